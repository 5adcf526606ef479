/* The spikerig runtime: it steps an integer spiking network, with no heap and no floating point.
 *
 * A network is a constant array of words, which may stay in flash. All that changes is in its state, an array in RAM.
 * Several states can share one network. Populations are named by their numbers, which network.h lists.
 */
#ifndef SPIKERIG_H
#define SPIKERIG_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Bring the network to rest. Call this before the first step of each sample. */
void spikerig_reset(const uint32_t *network, uint32_t *state);

/* Give an input population its values for the next step. A value outside the input's range is clipped to it. */
void spikerig_write(const uint32_t *network, uint32_t *state, uint32_t population, const int32_t *values);

/* Take one step. Write every input first, even one that has not changed. */
void spikerig_step(const uint32_t *network, uint32_t *state);

/* Copy out what a population emitted in the last step. A spike is 1. */
void spikerig_read(const uint32_t *network, const uint32_t *state, uint32_t population, int32_t *values);

#ifdef __cplusplus
}
#endif

#endif
