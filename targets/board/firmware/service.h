/* The commands of a board: it takes a packed network, and streams input through it. docs/serial.md specifies them.
 *
 * The service knows nothing of frames or hardware. So the target `c` calls this same code, with no serial line.
 */
#ifndef SERVICE_H
#define SERVICE_H

#include <stdint.h>

#include "port.h"

enum { SURVEY = 8, STORE, OPEN, FEED, TIMING };

#define SERVICE_COMMANDS (1u << SURVEY | 1u << STORE | 1u << OPEN | 1u << FEED | 1u << TIMING)
#define SERVICE_MIN_REPLY 96u /* bytes. Every reply but FEED's fits in this. */

/* The service's memory. All but the first three fields must start at zero. */
typedef struct {
    const board_description *board;
    uint32_t (*ticks)(void);   /* the clock that times the steps, or null */
    void (*before_step)(void); /* lets the agent say that it is busy, or null */
    uint32_t n_stored_bytes;   /* of the network in RAM */
    const uint32_t *network;   /* the one whose stream is open, or null */
    uint32_t *state;
    uint8_t *wanted;           /* for each population, whether to send its rows and its voltages */
    uint32_t steps_in_sample;  /* the network returns to rest after this many steps, unless it is 0 */
    uint32_t step_in_sample;
    uint32_t slot;             /* where the stream has got to within a step */
    uint32_t byte_in_slot;
    uint32_t n_steps;          /* since the stream was opened */
    uint32_t longest_ticks;
    uint64_t total_ticks;
} board_service;

/* Run a request, and write its reply, of at most `capacity` bytes. Return the length of the reply. */
uint32_t service_call(board_service *service, const uint8_t *request, uint32_t length, uint8_t *reply,
                      uint32_t capacity);

/* Close the stream. A stored network stays. */
void service_release(board_service *service);

/* Return the size of a board_service, for a caller that is not written in C. */
uint32_t service_size(void);

#endif
