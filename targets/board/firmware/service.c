/* The commands of a board. service.h introduces them.
 *
 * RAM holds the stored network, if that is the one in use, then the state, and then a byte for each population that
 * says what the host wants of it.
 *
 * An open stream takes the rows of the inputs, steps, and gives the wanted rows and voltages. Messages may cut it
 * anywhere, so no row needs to fit in one. With n populations, a step has 3 n "slots": first each population's input,
 * then each one's output, and then each one's voltages. Most slots are empty.
 */
#include "service.h"

#include "bytes.h"
#include "check.h"
#include "spikerig.h"
#include "spikerig_layout.h"

enum { OK, UNSUPPORTED, BAD_REQUEST };
enum { WANTS_ROWS = 1, WANTS_VOLTAGES = 2 };

#define HASH_BYTES 32u
#define OPEN_HEADER_BYTES 5u

/* A request's body, and the part of its reply that is still free. */
typedef struct {
    const uint8_t *body;
    uint32_t length;
    uint8_t *reply;
    const uint8_t *reply_end;
} exchange;

/* Each command returns null, or the reason why it refuses the request. */
typedef const char *refusal;

static const uint32_t *sound_or_null(const uint32_t *network, uint32_t n_words)
{
    return network && network_is_sound(network, n_words) ? network : 0;
}

static const uint32_t *stored_network(const board_service *service)
{
    return sound_or_null(service->board->ram, service->n_stored_bytes / 4);
}

static const uint32_t *built_in_network(const board_service *service)
{
    return sound_or_null(service->board->flash, service->board->n_flash_words);
}

static uint8_t *put_hash(uint8_t *to, const uint32_t *network)
{
    for (uint32_t i = 0; i < HASH_BYTES / 4; i++) {
        to = put_u32(to, network ? spikerig_header_of(network)->hash[i] : 0);
    }
    return to;
}

static refusal survey(const board_service *service, exchange *call)
{
    call->reply = put_u32(call->reply, SPIKERIG_FORMAT);
    call->reply = put_u32(call->reply, 4 * service->board->n_ram_words);
    call->reply = put_u32(call->reply, service->board->ticks_per_second);
    call->reply = put_hash(call->reply, stored_network(service));
    call->reply = put_hash(call->reply, built_in_network(service));
    return 0;
}

static refusal store(board_service *service, const exchange *call)
{
    if (call->length < 4) {
        return "A part of a network must begin with its offset.";
    }
    uint32_t offset = get_u32(call->body);
    uint32_t n_bytes = call->length - 4;
    if (offset != 0 && offset != service->n_stored_bytes) {
        return "The parts of a network must come in order.";
    }
    service_release(service);
    service->n_stored_bytes = 0;
    if (n_bytes > 4 * service->board->n_ram_words - offset) {
        return "The network is too big for the board's RAM.";
    }
    put_bytes((uint8_t *)service->board->ram + offset, call->body + 4, n_bytes);
    service->n_stored_bytes = offset + n_bytes;
    return 0;
}

static refusal open_stream(board_service *service, const exchange *call)
{
    service_release(service);
    if (call->length < OPEN_HEADER_BYTES) {
        return "The request is too short.";
    }
    int is_built_in = call->body[0] != 0;
    const uint32_t *network = is_built_in ? built_in_network(service) : stored_network(service);
    if (!network) {
        return "The network is missing, incomplete or malformed.";
    }
    const spikerig_header *header = spikerig_header_of(network);
    if (call->length - OPEN_HEADER_BYTES != header->n_populations) {
        return "The request needs one byte for each population.";
    }
    uint32_t state_offset = is_built_in ? 0 : header->n_words;
    uint32_t wanted_words = (header->n_populations + 3) / 4;
    if (state_offset + header->n_state_words + wanted_words > service->board->n_ram_words) {
        return "The network's state is too big for the board's RAM.";
    }

    service->n_stored_bytes = 4 * state_offset; /* the state overwrites whatever lay beyond */
    service->network = network;
    service->state = service->board->ram + state_offset;
    service->wanted = (uint8_t *)(service->state + header->n_state_words);
    put_bytes(service->wanted, call->body + OPEN_HEADER_BYTES, header->n_populations);
    service->steps_in_sample = get_u32(call->body + 1);
    service->step_in_sample = 0;
    service->slot = 0;
    service->byte_in_slot = 0;
    service->n_steps = 0;
    service->longest_ticks = 0;
    service->total_ticks = 0;
    spikerig_reset(network, service->state);
    return 0;
}

/* Return the number of bytes in the stream's present slot, and find their offset in the state. */
static uint32_t find_slot(const board_service *service, uint32_t *offset)
{
    uint32_t n_populations = spikerig_header_of(service->network)->n_populations;
    uint32_t index = service->slot % n_populations;
    const spikerig_population *population = spikerig_populations(service->network) + index;
    uint32_t row_bytes = population->emits_spikes ? (population->size + 7) / 8 : 4 * population->size;
    uint8_t wanted = population->is_input ? 0 : service->wanted[index];
    switch (service->slot / n_populations) {
    case 0:
        *offset = spikerig_row(service->network, service->state, index, 0);
        return population->is_input ? row_bytes : 0;
    case 1:
        *offset = spikerig_row(service->network, service->state, index, 1);
        return wanted & WANTS_ROWS ? row_bytes : 0;
    default:
        *offset = population->is_input ? 0 : population->voltages;
        return wanted & WANTS_VOLTAGES ? 4 * population->size : 0;
    }
}

static void take_step(board_service *service)
{
    if (service->before_step) {
        service->before_step();
    }
    uint32_t start = service->ticks ? service->ticks() : 0;
    spikerig_step(service->network, service->state);
    uint32_t ticks = service->ticks ? service->ticks() - start : 0;

    service->n_steps++;
    service->total_ticks += ticks;
    if (ticks > service->longest_ticks) {
        service->longest_ticks = ticks;
    }
}

static void go_to_next_slot(board_service *service)
{
    uint32_t n_populations = spikerig_header_of(service->network)->n_populations;
    service->slot++;
    service->byte_in_slot = 0;
    if (service->slot == n_populations) {
        take_step(service);
    } else if (service->slot == 3 * n_populations) {
        service->slot = 0;
        if (service->steps_in_sample && ++service->step_in_sample == service->steps_in_sample) {
            service->step_in_sample = 0;
            spikerig_reset(service->network, service->state);
        }
    }
}

/* Move the stream on, until it needs input that the request does not have, or room that the reply does not have. */
static refusal feed(board_service *service, exchange *call)
{
    if (!service->network) {
        return "No stream is open.";
    }
    for (;;) {
        uint32_t offset;
        uint32_t n_left = find_slot(service, &offset) - service->byte_in_slot;
        uint8_t *place = (uint8_t *)(service->state + offset) + service->byte_in_slot;
        uint32_t n_moved;
        if (service->slot < spikerig_header_of(service->network)->n_populations) {
            n_moved = smaller(n_left, call->length);
            put_bytes(place, call->body, n_moved);
            call->body += n_moved;
            call->length -= n_moved;
        } else {
            n_moved = smaller(n_left, (uint32_t)(call->reply_end - call->reply));
            call->reply = put_bytes(call->reply, place, n_moved);
        }
        if (n_moved < n_left) {
            service->byte_in_slot += n_moved;
            break;
        }
        go_to_next_slot(service);
    }
    if (call->length) {
        service_release(service);
        return "The request has input for more steps than the reply can answer.";
    }
    return 0;
}

static refusal timing(const board_service *service, exchange *call)
{
    call->reply = put_u32(call->reply, service->n_steps);
    call->reply = put_u32(call->reply, service->longest_ticks);
    call->reply = put_u32(call->reply, (uint32_t)service->total_ticks);
    call->reply = put_u32(call->reply, (uint32_t)(service->total_ticks >> 32));
    return 0;
}

static refusal run_command(board_service *service, uint8_t command, exchange *call)
{
    switch (command) {
    case SURVEY:
        return survey(service, call);
    case STORE:
        return store(service, call);
    case OPEN:
        return open_stream(service, call);
    case FEED:
        return feed(service, call);
    default:
        return timing(service, call);
    }
}

uint32_t service_call(board_service *service, const uint8_t *request, uint32_t length, uint8_t *reply,
                      uint32_t capacity)
{
    if (length == 0 || request[0] < SURVEY || request[0] > TIMING) {
        reply[0] = UNSUPPORTED;
        return (uint32_t)(put_text(reply + 1, "The board has no such command.") - reply);
    }
    exchange call = {request + 1, length - 1, reply + 1, reply + capacity};
    refusal reason = run_command(service, request[0], &call);
    reply[0] = reason ? BAD_REQUEST : OK;
    const uint8_t *end = reason ? put_text(reply + 1, reason) : call.reply;
    return (uint32_t)(end - reply);
}

void service_release(board_service *service)
{
    service->network = 0;
}

uint32_t service_size(void)
{
    return sizeof(board_service);
}
