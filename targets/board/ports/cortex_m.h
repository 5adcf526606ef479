/* What the ports to Arm's Cortex-M processors share. */
#ifndef CORTEX_M_H
#define CORTEX_M_H

#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))

/* Each of these has a bit for each interrupt, 32 to a word. */
#define NVIC_ISER(word) REGISTER(0xE000E100u + 4 * (word)) /* enables */
#define NVIC_ICER(word) REGISTER(0xE000E180u + 4 * (word)) /* disables */
#define NVIC_ICPR(word) REGISTER(0xE000E280u + 4 * (word)) /* clears what is pending */

/* A port defines these two. The second handles the SysTick timer's interrupt, if the port starts that timer. */
void port_start(void);
void port_systick(void);

/* Wait until `*address & mask` is `wanted`, or give up after some milliseconds. An emulator may never set it. */
void wait_for_bits(const volatile uint32_t *address, uint32_t mask, uint32_t wanted);

/* Sleep until one of `interrupts`, in that `word` of the NVIC, or SysTick is raised. They need no handlers. */
void sleep_until(uint32_t word, uint32_t interrupts);

/* Serve the host, with the memory that the linker script leaves free. `noise` should differ at each start. */
void serve(const char *name, uint32_t ticks_per_second, uint32_t noise);

#endif
