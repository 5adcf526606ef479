/* The port to the first BBC micro:bit, whose chip is Nordic's nRF51822. The serial line is the one on its USB socket.
 *
 * Registers and bits have the names that Nordic's headers nrf51.h and nrf51_bitfields.h give them.
 * Writing 1 to a task starts it. An event's register holds 1 once the event has happened, until it is cleared.
 */
#include "cortex_m.h"
#include "port.h"

#if BAUD != 115200
#error "This port sets the UART to 115200 baud."
#endif

#define TIMER_HZ 16000000u
#define TX_PIN 24u
#define RX_PIN 25u

#define POWER_RAMON REGISTER(0x40000524u)
#define RAMON_BOTH_BLOCKS_ON 0x3u

#define CLOCK_TASKS_HFCLKSTART REGISTER(0x40000000u)
#define CLOCK_EVENTS_HFCLKSTARTED REGISTER(0x40000100u)

#define GPIO_OUTSET REGISTER(0x50000508u)
#define GPIO_PIN_CNF(pin) REGISTER(0x50000700u + 4 * (pin))
#define PIN_OUTPUT 0x3u          /* with its input buffer disconnected */
#define PIN_INPUT_PULLED_UP 0xCu

#define UART0_TASKS_STARTRX REGISTER(0x40002000u)
#define UART0_TASKS_STARTTX REGISTER(0x40002008u)
#define UART0_EVENTS_RXDRDY REGISTER(0x40002108u)
#define UART0_EVENTS_TXDRDY REGISTER(0x4000211Cu)
#define UART0_EVENTS_ERROR REGISTER(0x40002124u)
#define UART0_INTENSET REGISTER(0x40002304u)
#define UART_INTENSET_RXDRDY_Msk (1u << 2)
#define UART0_ERRORSRC REGISTER(0x40002480u)
#define UART0_ENABLE REGISTER(0x40002500u)
#define UART_ENABLE_ENABLE_Enabled 4u
#define UART0_PSELTXD REGISTER(0x4000250Cu)
#define UART0_PSELRXD REGISTER(0x40002514u)
#define UART0_RXD REGISTER(0x40002518u)
#define UART0_TXD REGISTER(0x4000251Cu)
#define UART0_BAUDRATE REGISTER(0x40002524u)
#define UART_BAUDRATE_BAUDRATE_Baud115200 0x01D7E000u
#define UART0_IRQn 2

/* The nRF51 has no SysTick. TIMER0 is its only timer with 32 bits. */
#define TIMER0_TASKS_START REGISTER(0x40008000u)
#define TIMER0_TASKS_CAPTURE0 REGISTER(0x40008040u)
#define TIMER0_EVENTS_COMPARE1 REGISTER(0x40008144u)
#define TIMER0_INTENSET REGISTER(0x40008304u)
#define TIMER_INTENSET_COMPARE1_Msk (1u << 17)
#define TIMER0_BITMODE REGISTER(0x40008508u)
#define TIMER_BITMODE_BITMODE_32Bit 3u
#define TIMER0_PRESCALER REGISTER(0x40008510u)
#define TIMER0_CC0 REGISTER(0x40008540u)
#define TIMER0_CC1 REGISTER(0x40008544u)
#define TIMER0_IRQn 8

#define RNG_TASKS_START REGISTER(0x4000D000u)
#define RNG_TASKS_STOP REGISTER(0x4000D004u)
#define RNG_EVENTS_VALRDY REGISTER(0x4000D100u)
#define RNG_VALUE REGISTER(0x4000D508u)

void port_systick(void)
{
}

uint32_t port_ticks(void)
{
    TIMER0_TASKS_CAPTURE0 = 1;
    return TIMER0_CC0;
}

static void wake_in_a_second(void)
{
    TIMER0_CC1 = port_ticks() + TIMER_HZ;
    TIMER0_EVENTS_COMPARE1 = 0;
}

/* Acknowledge an overrun or a break, as Nordic's driver does. The frame's CRC shows what was lost. */
static void clear_errors(void)
{
    if (UART0_EVENTS_ERROR) {
        UART0_EVENTS_ERROR = 0;
        UART0_ERRORSRC = UART0_ERRORSRC; /* writing 1 clears a bit */
    }
}

int port_read(void)
{
    if (!UART0_EVENTS_RXDRDY) {
        clear_errors();
        sleep_until(0, 1u << UART0_IRQn | 1u << TIMER0_IRQn);
    }
    if (TIMER0_EVENTS_COMPARE1) {
        wake_in_a_second();
    }
    if (!UART0_EVENTS_RXDRDY) {
        return -1;
    }
    UART0_EVENTS_RXDRDY = 0; /* before the read, which raises the event again if more bytes wait */
    return (int)(UART0_RXD & 0xFF);
}

void port_write(uint8_t byte)
{
    UART0_EVENTS_TXDRDY = 0;
    UART0_TXD = byte;
    wait_for_bits(&UART0_EVENTS_TXDRDY, 1, 1);
}

static void start_clock(void)
{
    /* The UART needs the crystal, since the chip's own oscillator is not accurate enough. */
    CLOCK_EVENTS_HFCLKSTARTED = 0;
    CLOCK_TASKS_HFCLKSTART = 1;
    wait_for_bits(&CLOCK_EVENTS_HFCLKSTARTED, 1, 1);

    TIMER0_BITMODE = TIMER_BITMODE_BITMODE_32Bit;
    TIMER0_PRESCALER = 0;
    TIMER0_INTENSET = TIMER_INTENSET_COMPARE1_Msk;
    TIMER0_TASKS_START = 1;
    wake_in_a_second();
}

static void start_serial_line(void)
{
    GPIO_OUTSET = 1u << TX_PIN; /* an idle line is high */
    GPIO_PIN_CNF(TX_PIN) = PIN_OUTPUT;
    GPIO_PIN_CNF(RX_PIN) = PIN_INPUT_PULLED_UP;
    UART0_PSELTXD = TX_PIN;
    UART0_PSELRXD = RX_PIN;
    UART0_BAUDRATE = UART_BAUDRATE_BAUDRATE_Baud115200;
    UART0_ENABLE = UART_ENABLE_ENABLE_Enabled;
    UART0_INTENSET = UART_INTENSET_RXDRDY_Msk;
    UART0_TASKS_STARTTX = 1;
    UART0_TASKS_STARTRX = 1;
}

static uint32_t random_word(void)
{
    uint32_t word = 0;
    RNG_TASKS_START = 1;
    for (int i = 0; i < 4; i++) {
        RNG_EVENTS_VALRDY = 0;
        wait_for_bits(&RNG_EVENTS_VALRDY, 1, 1);
        word = word << 8 | (RNG_VALUE & 0xFF);
    }
    RNG_TASKS_STOP = 1;
    return word;
}

/* Early revisions of the chip need this before any peripheral works (Nordic's anomaly 26). On later ones it only hides
 * peripherals that the firmware does not use. The two registers have no public names. */
static void enable_peripherals(void)
{
    REGISTER(0x40000504u) = 0xC007FFDFu;
    REGISTER(0x40006C18u) = 0x00008000u;
}

void port_start(void)
{
    POWER_RAMON |= RAMON_BOTH_BLOCKS_ON; /* as Nordic's start-up code does, for early revisions (anomaly 16) */
    enable_peripherals();
    start_clock();
    start_serial_line();
    serve("microbit", TIMER_HZ, random_word());
}
