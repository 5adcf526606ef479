/* Start-up and sleep for a Cortex-M processor. cortex_m.ld lays out the memory. */
#include "cortex_m.h"

#include "port.h"

#define SCB_AIRCR REGISTER(0xE000ED0Cu)
#define AIRCR_RESET_REQUEST 0x05FA0004u /* the register's key, and SYSRESETREQ */
#define MAX_TRIES 100000u /* over 2 ms at 168 MHz, and over 20 ms at 16 MHz. No wait should pass 1 ms. */

extern uint32_t stack_top[], data_start[], data_end[], bss_start[], bss_end[], free_ram_start[], free_ram_end[];
extern const uint32_t data_in_flash[], network_start[], network_end[];

/* This word is not cleared at a start. So after a reset it holds the last boot ID, even where `noise` is constant. */
__attribute__((section(".noinit"))) static volatile uint32_t boot_id;

void reset_handler(void);

void reset_handler(void)
{
    const uint32_t *initial = data_in_flash;
    for (uint32_t *word = data_start; word != data_end; word++) {
        *word = *initial++;
    }
    for (uint32_t *word = bss_start; word != bss_end; word++) {
        *word = 0;
    }
    port_start();
}

/* After a fault, start again. The host then sees a new boot ID, and says that the board has restarted. */
static void restart(void)
{
    SCB_AIRCR = AIRCR_RESET_REQUEST;
    for (;;) {
    }
}

/* The vector table has only the processor's own exceptions, since no peripheral's interrupt is ever taken. */
__attribute__((section(".vectors"), used)) static const struct {
    const uint32_t *stack;
    void (*handlers[15])(void);
} vectors = {stack_top,
             {reset_handler, restart, restart, restart, restart, restart, 0, 0, 0, 0, restart, restart, 0, restart,
              port_systick}};

void wait_for_bits(const volatile uint32_t *address, uint32_t mask, uint32_t wanted)
{
    for (uint32_t tries = 0; tries < MAX_TRIES && (*address & mask) != wanted; tries++) {
    }
}

/* A pending interrupt ends the sleep even while interrupts are masked. One whose cause still holds stays pending when
 * it is cleared, so a byte that came just before the sleep is not missed. */
void sleep_until(uint32_t word, uint32_t interrupts)
{
    __asm__ volatile("cpsid i" ::: "memory");
    NVIC_ICPR(word) = interrupts;
    NVIC_ISER(word) = interrupts;
    __asm__ volatile("dsb\n wfi" ::: "memory");
    NVIC_ICER(word) = interrupts;
    __asm__ volatile("dsb\n isb\n cpsie i" ::: "memory");
}

void serve(const char *name, uint32_t ticks_per_second, uint32_t noise)
{
    /* A large odd step keeps the session numbers of two starts far apart, since they count up from the boot ID. */
    boot_id = boot_id + 0x9E3779B9u + noise;
    board_description board = {
        .name = name,
        .ticks_per_second = ticks_per_second,
        .boot_id = boot_id,
        .ram = free_ram_start,
        .n_ram_words = (uint32_t)((uintptr_t)free_ram_end - (uintptr_t)free_ram_start) / 4,
        .flash = network_start,
        .n_flash_words = (uint32_t)((uintptr_t)network_end - (uintptr_t)network_start) / 4,
    };
    agent_run(&board);
}
