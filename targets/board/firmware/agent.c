/* The board's end of a session, by the rules of docs/serial.md.
 *
 * The host sends a frame again until it is answered. The agent knows a repeat by its sequence number, and so never
 * runs a request twice. A watchdog ends the session when the host has been silent for too long.
 *
 * The agent does not listen while it computes. If the host sent a frame again in that time, a real UART would keep only
 * its end, and the NAK for that would make the agent miss the next frame's start too, and so on. The host sends again
 * after 20 ms, but waits 250 ms once it has heard BUSY. So a call's first BUSY goes out before any long work.
 */
#include "bytes.h"
#include "frames.h"
#include "port.h"
#include "service.h"

enum { HELLO = 0x01, PART, CALL, NEXT, PING, BYE };
enum { WELCOME = 0x81, MORE, DONE, BUSY, NAK, REFUSED };

#define PROTOCOL_VERSION 1u
#define HELLO_BYTES 5u
#define MIN_PAYLOAD 64u
#define MIN_WATCHDOG_MS 100u
#define MAX_WATCHDOG_MS 10000u /* the clock must not wrap round in twice this time */
#define FIRST_BUSY_MS 3u       /* a USB adapter may hold it back for another 16 ms */
#define BUSY_EVERY_MS 100u

#if MESSAGE_BYTES < SERVICE_MIN_REPLY
#error "MESSAGE_BYTES is too small for the service's replies."
#endif

static board_service service;
static uint8_t request[MESSAGE_BYTES];
static uint8_t reply[MESSAGE_BYTES];
static uint32_t n_sessions;
static const char *why_ended = "it knows no such session";

static struct {
    uint32_t number; /* 0 if there is no session */
    uint32_t hello_sequence;
    uint32_t sequence; /* of the last frame that was acted on */
    uint32_t max_payload;
    uint32_t watchdog_ms;
    uint32_t answered_at; /* in ticks: when the last answer, or the last BUSY, was sent */
    uint32_t busy_due_ms; /* the time after that by which a running call must say BUSY */
    uint32_t request_length;
    uint32_t reply_length;
    uint32_t reply_sent;
    frame last_answer; /* kept in case the frame that it answered comes again */
} session;

static uint32_t in_ticks(uint32_t milliseconds)
{
    return service.board->ticks_per_second / 1000 * milliseconds;
}

static uint32_t silent_ticks(void)
{
    return port_ticks() - session.answered_at;
}

static void send_empty(uint8_t kind, uint32_t number, uint32_t sequence)
{
    frame sent = {kind, number, sequence, 0, 0};
    frame_send(&sent);
}

static void send_last_answer(void)
{
    frame_send(&session.last_answer);
    session.answered_at = port_ticks();
}

/* Say BUSY now if it would fall due during the coming step. Nothing is known of the time of a stream's first step. */
static void report_busy(void)
{
    if (service.n_steps == 0 || silent_ticks() + service.longest_ticks > in_ticks(session.busy_due_ms)) {
        send_empty(BUSY, session.number, session.sequence);
        session.answered_at = port_ticks();
        session.busy_due_ms = BUSY_EVERY_MS;
    }
}

static void end_session(const char *reason)
{
    session.number = 0;
    why_ended = reason;
    service_release(&service);
}

static void refuse(const frame *received)
{
    uint8_t payload[MIN_PAYLOAD];
    uint8_t *end = put_text(put_u32(payload, service.board->boot_id), why_ended);
    frame sent = {REFUSED, received->session, received->sequence, payload, (uint32_t)(end - payload)};
    frame_send(&sent);
}

static uint32_t within(uint32_t value, uint32_t least, uint32_t most)
{
    return value < least ? least : smaller(value, most);
}

static void open_session(const frame *hello)
{
    end_session("another host said hello");
    while (session.number == 0) {
        session.number = service.board->boot_id + ++n_sessions;
    }
    session.hello_sequence = hello->sequence;
    session.sequence = 0;
    session.max_payload = within(get_u16(hello->payload + 1), MIN_PAYLOAD, MESSAGE_BYTES);
    session.watchdog_ms = within(get_u16(hello->payload + 3), MIN_WATCHDOG_MS, MAX_WATCHDOG_MS);
    session.request_length = 0;
    session.reply_length = 0;
    session.reply_sent = 0;

    uint8_t *end = reply;
    *end++ = PROTOCOL_VERSION;
    end = put_u32(end, service.board->boot_id);
    end = put_u16(end, session.max_payload);
    end = put_u16(end, session.watchdog_ms);
    end = put_u32(end, MESSAGE_BYTES);
    end = put_u32(end, SERVICE_COMMANDS);
    end = put_text(end, service.board->name);
    session.last_answer = (frame){WELCOME, session.number, hello->sequence, reply, (uint32_t)(end - reply)};
    send_last_answer();
}

static void answer_hello(const frame *hello)
{
    if (hello->length != HELLO_BYTES || hello->payload[0] != PROTOCOL_VERSION) {
        static const uint8_t version = PROTOCOL_VERSION;
        frame sent = {WELCOME, 0, hello->sequence, &version, 1};
        frame_send(&sent);
    } else if (session.number == 0 || hello->sequence != session.hello_sequence) {
        open_session(hello);
    } else if (session.last_answer.kind == WELCOME) { /* the welcome was lost */
        send_last_answer();
    }
}

static void act_on(const frame *received)
{
    if (received->kind == PART || received->kind == CALL) {
        if (received->length > MESSAGE_BYTES - session.request_length) {
            end_session("a request was too long");
            refuse(received);
            return;
        }
        put_bytes(request + session.request_length, received->payload, received->length);
        session.request_length += received->length;
    }
    session.sequence = received->sequence;
    if (received->kind == CALL) {
        session.answered_at = port_ticks();
        session.busy_due_ms = FIRST_BUSY_MS;
        session.reply_length = service_call(&service, request, session.request_length, reply, MESSAGE_BYTES);
        session.reply_sent = 0;
        session.request_length = 0;
    }

    session.last_answer = (frame){DONE, session.number, session.sequence, reply + session.reply_sent, 0};
    if (received->kind == CALL || received->kind == NEXT) {
        session.last_answer.length = smaller(session.reply_length - session.reply_sent, session.max_payload);
        session.reply_sent += session.last_answer.length;
        session.last_answer.kind = session.reply_sent < session.reply_length ? MORE : DONE;
    }
    send_last_answer();
}

static void answer(const frame *received)
{
    if (received->kind >= WELCOME) {
        return; /* the line has echoed one of our own frames */
    }
    if (received->kind == HELLO) {
        answer_hello(received);
    } else if (session.number == 0 || received->session != session.number) {
        refuse(received);
    } else if (received->kind == BYE) {
        end_session("the host left");
        send_empty(DONE, received->session, received->sequence);
    } else if (received->sequence == session.sequence + 1) {
        act_on(received);
    } else if (received->sequence == session.sequence) {
        send_last_answer();
    }
}

static void check_watchdog(void)
{
    if (session.number && silent_ticks() > in_ticks(session.watchdog_ms)) {
        end_session("the watchdog heard nothing from the host");
    }
}

void agent_run(const board_description *board)
{
    service.board = board;
    service.ticks = port_ticks;
    service.before_step = report_busy;
    for (;;) {
        int byte = port_read();
        if (byte <= 0) { /* the line is idle, or a frame ends */
            check_watchdog();
        }
        if (byte < 0) {
            continue;
        }
        frame received;
        frame_status status = frame_receive((uint8_t)byte, &received);
        if (status == FRAME_COMPLETE) {
            answer(&received);
        } else if (status == FRAME_DAMAGED && session.number) {
            send_empty(NAK, session.number, session.sequence);
        }
    }
}
