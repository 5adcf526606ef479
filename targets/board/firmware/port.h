/* What a port to a board supplies: start-up, a clock, and reading and writing bytes.
 *
 * Its start-up code prepares memory, the clock and the serial line (8N1, no flow control), and then calls agent_run.
 * The agent needs 1.5 kB of stack.
 */
#ifndef PORT_H
#define PORT_H

#include <stdint.h>

/* Return a count that rises steadily, and wraps round at 2^32. */
uint32_t port_ticks(void);

/* Return the next byte from the serial line, or -1 if there is none. It may first sleep, for a second at most.
 * Bytes that come while the agent computes or writes may be lost, so a port needs no buffer. */
int port_read(void);

/* Send one byte, and wait if the line is busy. */
void port_write(uint8_t byte);

typedef struct {
    const char *name;          /* up to 40 letters */
    uint32_t ticks_per_second; /* from 1,000 to 200,000,000 */
    uint32_t boot_id;          /* should differ from one start to the next */
    uint32_t *ram;             /* free memory, for a network that the host sends, and for the state */
    uint32_t n_ram_words;
    const uint32_t *flash; /* where a network may have been built into the image, or null */
    uint32_t n_flash_words;
} board_description;

/* Serve the host for ever. The agent supplies this function. */
void agent_run(const board_description *board);

#endif
