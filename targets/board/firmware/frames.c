/* Frames, as docs/serial.md specifies them.
 *
 * COBS (consistent overhead byte stuffing) removes the zeros from a frame. It sends each run of other bytes after a
 * code, which is the length of the run plus 1. A zero is implied after each run, except after the last one and after
 * a run of the greatest length.
 */
#include "frames.h"

#include "bytes.h"
#include "port.h"

#define HEADER_BYTES 9u
#define CRC_BYTES 4u
#define LONGEST_CODE 255u

/* The agent sends only between two received frames, so one buffer serves both directions. */
static uint8_t buffer[HEADER_BYTES + MESSAGE_BYTES + CRC_BYTES];

static struct {
    uint32_t length; /* of what is decoded so far. It stops at one more than the buffer holds. */
    uint8_t code;    /* of the present run, or 0 before the first */
    uint8_t left_in_run;
} decoder;

/* This is zlib's CRC-32, computed four bits at a time. */
static uint32_t crc32(const uint8_t *bytes, uint32_t length)
{
    static const uint32_t of_nibble[16] = {0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4,
                                           0x4DB26158, 0x5005713C, 0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C,
                                           0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C};
    uint32_t crc = 0xFFFFFFFF;
    for (uint32_t i = 0; i < length; i++) {
        crc ^= bytes[i];
        crc = crc >> 4 ^ of_nibble[crc & 15];
        crc = crc >> 4 ^ of_nibble[crc & 15];
    }
    return ~crc;
}

static void keep(uint8_t byte)
{
    if (decoder.length < sizeof buffer) {
        buffer[decoder.length] = byte;
    }
    if (decoder.length <= sizeof buffer) {
        decoder.length++;
    }
}

static frame_status finish(frame *received)
{
    uint32_t length = decoder.length;
    if (decoder.left_in_run || length < HEADER_BYTES + CRC_BYTES || length > sizeof buffer) {
        return FRAME_DAMAGED;
    }
    uint32_t checked_bytes = length - CRC_BYTES;
    if (crc32(buffer, checked_bytes) != get_u32(buffer + checked_bytes)) {
        return FRAME_DAMAGED;
    }
    received->kind = buffer[0];
    received->session = get_u32(buffer + 1);
    received->sequence = get_u32(buffer + 5);
    received->payload = buffer + HEADER_BYTES;
    received->length = checked_bytes - HEADER_BYTES;
    return FRAME_COMPLETE;
}

frame_status frame_receive(uint8_t byte, frame *received)
{
    if (byte == 0) {
        int is_empty = decoder.code == 0;
        frame_status status = is_empty ? FRAME_INCOMPLETE : finish(received);
        decoder.length = 0;
        decoder.code = 0;
        decoder.left_in_run = 0;
        return status;
    }
    if (decoder.left_in_run) {
        keep(byte);
        decoder.left_in_run--;
    } else {
        if (decoder.code != 0 && decoder.code != LONGEST_CODE) {
            keep(0);
        }
        decoder.code = byte;
        decoder.left_in_run = (uint8_t)(byte - 1);
    }
    return FRAME_INCOMPLETE;
}

static void write_encoded(const uint8_t *next, const uint8_t *end)
{
    for (;;) {
        uint32_t code = 1;
        while (code < LONGEST_CODE && next + code - 1 < end && next[code - 1] != 0) {
            code++;
        }
        port_write((uint8_t)code);
        for (uint32_t i = 1; i < code; i++) {
            port_write(*next++);
        }
        if (next == end) {
            return;
        }
        if (code != LONGEST_CODE) {
            next++; /* past the implied zero */
        }
    }
}

void frame_send(const frame *sent)
{
    uint8_t *end = buffer;
    *end++ = sent->kind;
    end = put_u32(end, sent->session);
    end = put_u32(end, sent->sequence);
    end = put_bytes(end, sent->payload, sent->length);
    end = put_u32(end, crc32(buffer, (uint32_t)(end - buffer)));
    port_write(0);
    write_encoded(buffer, end);
    port_write(0);
}
