/* The firmware gets a fixed share of the flash and of the RAM, so what is left for a network is known without building.
 * The build puts a board's sizes in place of the names in braces. The stack is lowest, so an overflow is a fault. */
MEMORY
{
    FLASH (rx) : ORIGIN = ${flash_start}, LENGTH = ${firmware_flash}
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = ${firmware_ram}
}

ENTRY(reset_handler)

network_start = ORIGIN(FLASH) + LENGTH(FLASH);
network_end = ORIGIN(FLASH) + ${flash};
free_ram_start = ORIGIN(RAM) + LENGTH(RAM);
free_ram_end = ORIGIN(RAM) + ${ram};

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); } > FLASH
    /* The deepest calls take about 1,300 bytes, most of it for the runtime's list of events. */
    .stack (NOLOAD) : { . += 1536; stack_top = .; } > RAM
    /* If this section were empty, it would lose its place in flash, and the image would reach up to the RAM. */
    .data : { data_start = .; LONG(0); *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
    data_in_flash = LOADADDR(.data);
    .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) . = ALIGN(4); bss_end = .; } > RAM AT > RAM
    .noinit (NOLOAD) : { *(.noinit*) } > RAM AT > RAM
    /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) }
}
