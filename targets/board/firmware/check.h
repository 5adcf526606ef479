#ifndef CHECK_H
#define CHECK_H

#include <stdint.h>

/* Tell whether the runtime can step `network`, of at most `n_words`, and stay within the network and its state. */
int network_is_sound(const uint32_t *network, uint32_t n_words);

#endif
