/* Little-endian numbers and text in messages, at any alignment. A function that writes returns where it ended. */
#ifndef BYTES_H
#define BYTES_H

#include <stdint.h>

static inline uint32_t get_u16(const uint8_t *from)
{
    return (uint32_t)from[0] | (uint32_t)from[1] << 8;
}

static inline uint32_t get_u32(const uint8_t *from)
{
    return get_u16(from) | get_u16(from + 2) << 16;
}

static inline uint8_t *put_u16(uint8_t *to, uint32_t number)
{
    to[0] = (uint8_t)number;
    to[1] = (uint8_t)(number >> 8);
    return to + 2;
}

static inline uint8_t *put_u32(uint8_t *to, uint32_t number)
{
    return put_u16(put_u16(to, number), number >> 16);
}

static inline uint8_t *put_bytes(uint8_t *to, const uint8_t *from, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        to[i] = from[i];
    }
    return to + count;
}

static inline uint8_t *put_text(uint8_t *to, const char *text)
{
    while (*text) {
        *to++ = (uint8_t)*text++;
    }
    return to;
}

static inline uint32_t smaller(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

#endif
