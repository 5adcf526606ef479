/* The frames of the serial link: a header, a payload and a CRC-32, encoded by COBS and set between zeros. */
#ifndef FRAMES_H
#define FRAMES_H

#include <stdint.h>

/* The longest payload, and also the longest request or reply. The firmware needs three buffers of this size. */
#ifndef MESSAGE_BYTES
#define MESSAGE_BYTES 1024u
#endif

typedef struct {
    uint8_t kind;
    uint32_t session;
    uint32_t sequence;
    const uint8_t *payload;
    uint32_t length;
} frame;

typedef enum { FRAME_INCOMPLETE, FRAME_DAMAGED, FRAME_COMPLETE } frame_status;

/* Take the next byte from the line. A complete frame's payload stays valid until the next call of either function. */
frame_status frame_receive(uint8_t byte, frame *received);

/* Write a frame to the line. */
void frame_send(const frame *sent);

#endif
