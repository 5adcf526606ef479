/* The port to ST's STM32F405. The serial line is USART1: PB6 sends, and PB7 receives.
 *
 * USART1's other pins, PA9 and PA10, must not be driven: boards with a USB socket often join PA9 to its 5 V.
 * The core runs at 168 MHz from the chip's own 16 MHz oscillator, so any board will do, whatever its crystal.
 * Registers and bits have the names that ST's header stm32f405xx.h gives them.
 */
#include "cortex_m.h"
#include "port.h"

#define CORE_HZ 168000000u
#define APB2_HZ (CORE_HZ / 2)

#define RCC_CR REGISTER(0x40023800u)
#define RCC_CR_PLLON (1u << 24)
#define RCC_CR_PLLRDY (1u << 25)
#define RCC_PLLCFGR REGISTER(0x40023804u)
#define RCC_PLLCFGR_FIELDS 0x0F437FFFu /* the other bits are reserved, and must keep their values */
#define RCC_PLLCFGR_PLLN_Pos 6
#define RCC_PLLCFGR_PLLQ_Pos 24
#define RCC_CFGR REGISTER(0x40023808u)
#define RCC_CFGR_SW_PLL 0x2u
#define RCC_CFGR_SWS 0xCu
#define RCC_CFGR_SWS_HSI 0x0u
#define RCC_CFGR_SWS_PLL 0x8u
#define RCC_CFGR_PPRE1_DIV4 0x1400u
#define RCC_CFGR_PPRE2_DIV2 0x8000u
#define RCC_AHB1ENR REGISTER(0x40023830u)
#define RCC_AHB1ENR_GPIOBEN (1u << 1)
#define RCC_AHB2ENR REGISTER(0x40023834u)
#define RCC_AHB2ENR_RNGEN (1u << 6)
#define RCC_APB2ENR REGISTER(0x40023844u)
#define RCC_APB2ENR_USART1EN (1u << 4)

#define FLASH_ACR REGISTER(0x40023C00u)
#define FLASH_ACR_LATENCY 0x7u
#define FLASH_ACR_LATENCY_5WS 0x5u
#define FLASH_ACR_ICEN (1u << 9)
#define FLASH_ACR_DCEN (1u << 10)

#define GPIOB_MODER REGISTER(0x40020400u)
#define GPIOB_PUPDR REGISTER(0x4002040Cu)
#define GPIOB_AFRL REGISTER(0x40020420u)
#define MODE_ALTERNATE 2u
#define PULL_UP 1u
#define GPIO_AF7_USART1 7u
#define TX_PIN 6
#define RX_PIN 7

#define USART1_SR REGISTER(0x40011000u)
#define USART_SR_ORE (1u << 3)
#define USART_SR_RXNE (1u << 5)
#define USART_SR_TXE (1u << 7)
#define USART1_DR REGISTER(0x40011004u)
#define USART1_BRR REGISTER(0x40011008u)
#define USART1_CR1 REGISTER(0x4001100Cu)
#define USART_CR1_RE (1u << 2)
#define USART_CR1_TE (1u << 3)
#define USART_CR1_RXNEIE (1u << 5)
#define USART_CR1_UE (1u << 13)
#define USART1_IRQn 37

#define RNG_CR REGISTER(0x50060800u)
#define RNG_CR_RNGEN (1u << 2)
#define RNG_SR REGISTER(0x50060804u)
#define RNG_SR_DRDY (1u << 0)
#define RNG_DR REGISTER(0x50060808u)

#define N_NVIC_WORDS 3u /* the chip has 82 interrupts */
#define SCB_VTOR REGISTER(0xE000ED08u)
#define FLASH_BASE 0x08000000u
#define SYSTICK_CTRL REGISTER(0xE000E010u)
#define SYSTICK_LOAD REGISTER(0xE000E014u)
#define SYSTICK_VAL REGISTER(0xE000E018u)
#define SYSTICK_ON_CORE_CLOCK_WITH_INTERRUPT 7u
#define SYSTICK_PERIOD (1u << 24) /* 0.1 s */

static volatile uint32_t ticks_of_past_periods;

void port_systick(void)
{
    ticks_of_past_periods += SYSTICK_PERIOD;
}

uint32_t port_ticks(void)
{
    /* SysTick counts down, and interrupts as it reaches 0. Read again if that happened, or is about to be handled. */
    for (;;) {
        uint32_t past = ticks_of_past_periods;
        uint32_t left = SYSTICK_VAL;
        if (left != 0 && past == ticks_of_past_periods) {
            return past + SYSTICK_PERIOD - left;
        }
    }
}

static int has_byte(void)
{
    return (USART1_SR & (USART_SR_RXNE | USART_SR_ORE)) != 0; /* reading SR and then DR also clears an overrun */
}

int port_read(void)
{
    if (!has_byte()) {
        sleep_until(USART1_IRQn / 32, 1u << USART1_IRQn % 32);
    }
    return has_byte() ? (int)(USART1_DR & 0xFF) : -1;
}

void port_write(uint8_t byte)
{
    wait_for_bits(&USART1_SR, USART_SR_TXE, USART_SR_TXE);
    USART1_DR = byte;
}

static void start_clock(void)
{
    /* A boot loader may have left the PLL running, and it can be set only while it is off. */
    RCC_CFGR = 0;
    wait_for_bits(&RCC_CFGR, RCC_CFGR_SWS, RCC_CFGR_SWS_HSI);
    RCC_CR &= ~RCC_CR_PLLON;
    wait_for_bits(&RCC_CR, RCC_CR_PLLRDY, 0);

    /* The core gets 16 MHz / M * N / P, with M = 8, N = 168 and P = 2, which is written as 0. Q = 7 gives the random
     * number generator its 48 MHz. */
    uint32_t pll = 8u | 168u << RCC_PLLCFGR_PLLN_Pos | 7u << RCC_PLLCFGR_PLLQ_Pos;
    RCC_PLLCFGR = (RCC_PLLCFGR & ~RCC_PLLCFGR_FIELDS) | pll;
    RCC_CR |= RCC_CR_PLLON;
    wait_for_bits(&RCC_CR, RCC_CR_PLLRDY, RCC_CR_PLLRDY);

    /* At 168 MHz and 3.3 V, flash needs five wait states. The two peripheral buses take 42 and 84 MHz at most. */
    FLASH_ACR = FLASH_ACR_LATENCY_5WS | FLASH_ACR_ICEN | FLASH_ACR_DCEN;
    wait_for_bits(&FLASH_ACR, FLASH_ACR_LATENCY, FLASH_ACR_LATENCY_5WS);
    RCC_CFGR = RCC_CFGR_PPRE1_DIV4 | RCC_CFGR_PPRE2_DIV2;
    RCC_CFGR |= RCC_CFGR_SW_PLL;
    wait_for_bits(&RCC_CFGR, RCC_CFGR_SWS, RCC_CFGR_SWS_PLL);

    SYSTICK_LOAD = SYSTICK_PERIOD - 1;
    SYSTICK_VAL = 0;
    SYSTICK_CTRL = SYSTICK_ON_CORE_CLOCK_WITH_INTERRUPT;
}

static void set_field(volatile uint32_t *address, uint32_t width, uint32_t index, uint32_t value)
{
    uint32_t mask = (1u << width) - 1;
    *address = (*address & ~(mask << width * index)) | value << width * index;
}

static void start_serial_line(void)
{
    RCC_AHB1ENR |= RCC_AHB1ENR_GPIOBEN;
    RCC_APB2ENR |= RCC_APB2ENR_USART1EN;
    (void)RCC_APB2ENR; /* a peripheral is ready only some cycles after its clock is enabled */

    for (uint32_t pin = TX_PIN; pin <= RX_PIN; pin++) {
        set_field(&GPIOB_AFRL, 4, pin, GPIO_AF7_USART1);
        set_field(&GPIOB_PUPDR, 2, pin, PULL_UP);
        set_field(&GPIOB_MODER, 2, pin, MODE_ALTERNATE);
    }
    USART1_CR1 = 0;
    USART1_BRR = (APB2_HZ + BAUD / 2) / BAUD;
    USART1_CR1 = USART_CR1_UE | USART_CR1_TE | USART_CR1_RE | USART_CR1_RXNEIE;
}

static uint32_t random_word(void)
{
    RCC_AHB2ENR |= RCC_AHB2ENR_RNGEN;
    (void)RCC_AHB2ENR;
    RNG_CR = RNG_CR_RNGEN;
    wait_for_bits(&RNG_SR, RNG_SR_DRDY, RNG_SR_DRDY);
    uint32_t word = RNG_DR;
    RNG_CR = 0;
    return word;
}

/* A boot loader that jumps here may leave its interrupts enabled, and its own vectors at address 0. */
static void take_over_interrupts(void)
{
    for (uint32_t word = 0; word < N_NVIC_WORDS; word++) {
        NVIC_ICER(word) = 0xFFFFFFFFu;
    }
    SCB_VTOR = FLASH_BASE;
}

void port_start(void)
{
    take_over_interrupts();
    start_clock();
    start_serial_line();
    serve("stm32f405", CORE_HZ, random_word());
}
