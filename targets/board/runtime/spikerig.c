/* The spikerig runtime. spikerig_layout.h describes its data, and spikerig's docs/semantics.md gives the equations.
 *
 * In a step, each population first gathers its input: the projections add to its currents, from only those sources that
 * emitted something. Then its neurons are updated. A current is decayed at the end of an update, so that the next
 * step can add straight to it.
 *
 * Sums are unsigned, so they wrap round and are never undefined. The network was proven to keep every final sum within
 * 24 bits, so a sum that has wrapped on the way still ends at the right value.
 */
#include "spikerig.h"

#include "spikerig_layout.h"

#define VOLTAGE_MAX 8388607       /* 2^23 - 1 */
#define NEVER_SATURATED 0x400000u /* 2^22, a size of voltage that is quick to test for */
#define WAITING 0x40000000u       /* marks the current of a neuron that is refractory, or awaits a late reset */
#define MAX_EVENTS 96u            /* each costs 8 bytes of stack. Beyond 257, their weights could overflow 16 bits. */
#define WEIGHT_OFFSET 128u        /* is added to each dense weight, which makes it unsigned */
#define EVEN_BYTES 0x00FF00FFu

/* Each hot loop has a function to itself, so that it need not share the registers with the code around it. */
#ifdef __GNUC__
#define NOT_INLINED static __attribute__((noinline))
#else
#define NOT_INLINED static
#endif

/* Clang would unroll a loop that already needs every register. */
#ifdef __clang__
#define NOT_UNROLLED _Pragma("clang loop unroll(disable)")
#else
#define NOT_UNROLLED
#endif

/* Some of the sources that emitted something in one step. */
typedef struct {
    uint32_t are_spikes;
    uint32_t source_size;
    uint32_t count;
    uint32_t sources[MAX_EVENTS];
    uint32_t values[MAX_EVENTS]; /* unused for spikes */
} event_list;

static int32_t clipped(int32_t value, int32_t lowest, int32_t highest)
{
    return value < lowest ? lowest : value > highest ? highest : value;
}

/* Projections */

/* Add to four currents the sums of bytes 0, 1, 2 and 3 of several words. `words` is the plain sum of those words.
 * `odd_bytes` has the sums of bytes 1 and 3 in its two halves. Taking those away leaves the sums of bytes 0 and 2. */
static inline void add_lanes(uint32_t *currents, uint32_t words, uint32_t odd_bytes, uint32_t offset, uint32_t scale)
{
    uint32_t even_bytes = words - (odd_bytes << 8);
    currents[0] += (even_bytes & 0xFFFF) * scale - offset;
    currents[1] += (odd_bytes & 0xFFFF) * scale - offset;
    currents[2] += (even_bytes >> 16) * scale - offset;
    currents[3] += (odd_bytes >> 16) * scale - offset;
}

/* Spikes only add weights. So four weights are added at once, as the bytes of one word. */
NOT_INLINED void dense_spikes(const event_list *events, const uint32_t *block, uint32_t scale, uint32_t *currents,
                              uint32_t size)
{
    const uint32_t *last = events->sources + events->count;
    uint32_t offset = WEIGHT_OFFSET * events->count * scale;
    for (uint32_t *end = currents + size; currents < end; currents += SPIKERIG_BLOCK) {
        uint32_t low_words = 0, low_odd_bytes = 0;
        uint32_t high_words = 0, high_odd_bytes = 0;
        for (const uint32_t *source = events->sources; source != last; source++) {
            const uint32_t *weights = block + 2 * *source;
            low_words += weights[0];
            low_odd_bytes += (weights[0] >> 8) & EVEN_BYTES;
            high_words += weights[1];
            high_odd_bytes += (weights[1] >> 8) & EVEN_BYTES;
        }
        add_lanes(currents, low_words, low_odd_bytes, offset, scale);
        add_lanes(currents + 4, high_words, high_odd_bytes, offset, scale);
        block += 2 * events->source_size;
    }
}

/* Values multiply their weights. The eight sums of a block are spelled out, so that they stay in registers. */
NOT_INLINED void dense_values(const event_list *events, const uint8_t *block, uint32_t scale, uint32_t *currents,
                              uint32_t size)
{
    uint32_t count = events->count;
    uint32_t start = 0; /* cancels the weights' offset */
    for (uint32_t event = 0; event != count; event++) {
        start -= WEIGHT_OFFSET * events->values[event];
    }
    for (uint32_t *end = currents + size; currents < end; currents += SPIKERIG_BLOCK) {
        uint32_t sums[SPIKERIG_BLOCK] = {start, start, start, start, start, start, start, start};
        NOT_UNROLLED
        for (uint32_t event = 0; event != count; event++) {
            const uint8_t *weights = block + SPIKERIG_BLOCK * events->sources[event];
            uint32_t value = events->values[event];
            sums[0] += value * weights[0];
            sums[1] += value * weights[1];
            sums[2] += value * weights[2];
            sums[3] += value * weights[3];
            sums[4] += value * weights[4];
            sums[5] += value * weights[5];
            sums[6] += value * weights[6];
            sums[7] += value * weights[7];
        }
        for (uint32_t i = 0; i < SPIKERIG_BLOCK; i++) {
            currents[i] += sums[i] * scale;
        }
        block += SPIKERIG_BLOCK * events->source_size;
    }
}

/* Add one source's `value`, times the weight of each of its synapses, to their targets' currents. */
static void sparse(const uint32_t *synapse, const uint32_t *end, uint32_t value, uint32_t *currents)
{
    for (; synapse != end; synapse++) {
        int8_t weight = (int8_t)(*synapse & 0xFF);
        currents[*synapse >> 8] += value * (uint32_t)weight;
    }
}

/* Tell whether some target reads the source at `place` through the kernel's position `tap`, and find that target. */
static int find_reader(const spikerig_axis *axis, uint32_t place, uint32_t tap, uint32_t *target)
{
    uint32_t padded = place + axis->padding;
    uint32_t reach = tap * axis->dilation;
    if (padded < reach) {
        return 0;
    }
    *target = (padded - reach) / axis->stride;
    return *target < axis->target_length && *target * axis->stride == padded - reach;
}

/* Add one source's `value`, times the kernels, to the current of every target that reads it. */
NOT_INLINED void convolve(const spikerig_conv *conv, const int8_t *kernels, uint32_t source, uint32_t value,
                          uint32_t *currents)
{
    uint32_t x = source % conv->x.source_length;
    uint32_t y = source / conv->x.source_length % conv->y.source_length;
    uint32_t channel = source / conv->x.source_length / conv->y.source_length;
    uint32_t plane = conv->y.target_length * conv->x.target_length;
    uint32_t n_channels = conv->group_targets;
    uint32_t *group = currents + channel / conv->group_sources * n_channels * plane;
    for (uint32_t tap_y = 0; tap_y < conv->y.kernel_length; tap_y++) {
        uint32_t target_y, target_x;
        if (!find_reader(&conv->y, y, tap_y, &target_y)) {
            continue;
        }
        for (uint32_t tap_x = 0; tap_x < conv->x.kernel_length; tap_x++) {
            if (!find_reader(&conv->x, x, tap_x, &target_x)) {
                continue;
            }
            uint32_t tap = (channel * conv->y.kernel_length + tap_y) * conv->x.kernel_length + tap_x;
            const int8_t *weights = kernels + tap * n_channels;
            uint32_t *pixel = group + target_y * conv->x.target_length + target_x;
            for (uint32_t i = 0; i < n_channels; i++) {
                pixel[i * plane] += value * (uint32_t)weights[i];
            }
        }
    }
}

/* Add what `events` cause through one projection to the `size` currents of its target. */
static void deliver(const uint32_t *network, const spikerig_projection *projection, const event_list *events,
                    uint32_t *currents, uint32_t size)
{
    const uint32_t *weights = network + projection->weights;
    if (projection->kind == SPIKERIG_DENSE) {
        if (events->are_spikes) {
            dense_spikes(events, weights, projection->scale, currents, size);
        } else {
            dense_values(events, (const uint8_t *)weights, projection->scale, currents, size);
        }
        return;
    }
    for (uint32_t i = 0; i < events->count; i++) {
        uint32_t source = events->sources[i];
        uint32_t value = (events->are_spikes ? 1 : events->values[i]) * projection->scale;
        if (projection->kind == SPIKERIG_SPARSE) {
            const uint32_t *first = network + projection->detail + source;
            sparse(weights + first[0], weights + first[1], value, currents);
        } else if (projection->kind == SPIKERIG_ONE_TO_ONE) {
            int8_t weight = ((const int8_t *)weights)[source * projection->detail];
            currents[source] += value * (uint32_t)weight;
        } else {
            const spikerig_conv *conv = (const spikerig_conv *)(network + projection->detail);
            convolve(conv, (const int8_t *)weights, source, value, currents);
        }
    }
}

/* Return the position of the lowest bit that is set. The factor is a de Bruijn sequence: each shift of it has
 * different top five bits, which index the table. */
static uint32_t lowest_bit(uint32_t word)
{
    static const uint8_t positions[32] = {0,  1,  28, 2,  29, 14, 24, 3, 30, 22, 20, 15, 25, 17, 4,  8,
                                          31, 27, 13, 23, 21, 19, 16, 7, 26, 12, 18, 6,  11, 5,  10, 9};
    uint32_t power_of_two = word & (0 - word);
    return positions[(uint32_t)(power_of_two * 0x077CB531u) >> 27];
}

/* List the sources that are not zero in `row`, from `first` on, until the list is full. Return where to go on. */
static uint32_t list_values(event_list *events, const uint32_t *row, uint32_t first)
{
    uint32_t count = 0;
    for (; first < events->source_size && count < MAX_EVENTS; first++) {
        events->sources[count] = first;
        events->values[count] = row[first];
        count += row[first] != 0;
    }
    events->count = count;
    return first;
}

/* Return a bit for each of `count` sources from `first` on, which says whether it fired its own delay ago. */
NOT_INLINED uint32_t delayed_spikes(const uint32_t *network, const uint32_t *state,
                                    const spikerig_projection *projection, uint32_t first, uint32_t count)
{
    const spikerig_population *source = spikerig_populations(network) + projection->source;
    uint32_t newest = spikerig_row(network, state, projection->source, projection->delay) - source->rows;
    const uint32_t *column = state + source->rows + first / 32;
    const uint8_t *delays = (const uint8_t *)(network + projection->source_delays) + first;
    uint32_t ring_words = source->n_rows * source->row_words;
    uint32_t spikes = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t row = newest - delays[i] * source->row_words;
        if (row > newest) { /* it has wrapped round */
            row += ring_words;
        }
        spikes |= column[row] & (uint32_t)1 << i;
    }
    return spikes;
}

/* List the sources whose spikes arrive, from `first` on, until the list is full. Return where to go on. */
static uint32_t list_spikes(event_list *events, const uint32_t *network, const uint32_t *state,
                            const spikerig_projection *projection, uint32_t first)
{
    const uint32_t *row = state + spikerig_row(network, state, projection->source, projection->delay);
    uint32_t count = 0;
    for (; first < events->source_size && count <= MAX_EVENTS - 32; first += 32) {
        uint32_t n_bits = events->source_size - first < 32 ? events->source_size - first : 32;
        uint32_t spikes = row[first / 32] & 0xFFFFFFFF >> (32 - n_bits);
        if (projection->source_delays) {
            spikes = delayed_spikes(network, state, projection, first, n_bits);
        }
        for (; spikes; spikes &= spikes - 1) {
            events->sources[count++] = first + lowest_bit(spikes);
        }
    }
    events->count = count;
    return first;
}

/* Deliver all that arrives through one projection in this step, one list of events at a time. */
static void project(const uint32_t *network, uint32_t *state, const spikerig_projection *projection,
                    const spikerig_population *target)
{
    const spikerig_population *source = spikerig_populations(network) + projection->source;
    const uint32_t *row = state + spikerig_row(network, state, projection->source, projection->delay);
    event_list events;
    events.are_spikes = source->emits_spikes;
    events.source_size = source->size;
    for (uint32_t next = 0; next < source->size;) {
        if (events.are_spikes) {
            next = list_spikes(&events, network, state, projection, next);
        } else {
            next = list_values(&events, row, next);
        }
        if (events.count) {
            deliver(network, projection, &events, state + target->currents, target->size);
        }
    }
}

/* Neurons */

/* Return value * decay / 2^30, truncated towards zero, plus `bias`. The top two bits of `value` are ignored,
 * which drops a mark of WAITING. On a Cortex-M4, the product and the sum are one instruction. */
static inline uint32_t decayed_plus(uint32_t value, int32_t decay, int32_t bias)
{
    uint32_t quadrupled = value << 2;
    uint32_t round_up = 0 - (quadrupled >> 31); /* so that a negative product is not rounded away from zero */
    uint64_t product = (uint64_t)((int64_t)(int32_t)quadrupled * decay);
    uint64_t addend = (uint64_t)(uint32_t)bias << 32 | round_up;
    return (uint32_t)((product + addend) >> 32);
}

/* One population on its way through an update. */
typedef struct {
    const spikerig_population *population;
    uint32_t *currents;
    uint32_t *voltages;
    uint32_t *waits; /* or null */
    uint32_t *row;
} neuron_arrays;

/* Set the number of steps for which neuron `i` waits: while it is refractory, or until its late reset.
 * Its next current is marked with a huge value, so that `update` needs no test of its own to send it to `settle`. */
static void set_wait(const neuron_arrays *neurons, uint32_t i, uint32_t n_steps)
{
    neurons->waits[i] = n_steps;
    if (n_steps) {
        neurons->currents[i] += WAITING;
    }
}

/* Finish the update of neuron `i`, whose voltage has been `charged`: it may wait, saturate or fire. */
NOT_INLINED void settle(const neuron_arrays *neurons, const spikerig_parameters *parameters, uint32_t i,
                        uint32_t charged)
{
    uint32_t reset = neurons->population->reset;
    if (neurons->waits && neurons->waits[i]) {
        set_wait(neurons, i, neurons->waits[i] - 1);
        if (reset != SPIKERIG_SUBTRACT_LATE) {
            return; /* it is refractory */
        }
        charged -= WAITING + (uint32_t)parameters->threshold;
    }
    int32_t voltage = clipped((int32_t)charged, -VOLTAGE_MAX, VOLTAGE_MAX);
    neurons->voltages[i] = (uint32_t)voltage;
    if (voltage <= parameters->threshold) {
        return;
    }
    neurons->row[i / 32] |= (uint32_t)1 << i % 32;
    if (neurons->waits) {
        set_wait(neurons, i, neurons->population->wait_after_spike);
    }
    if (reset == SPIKERIG_RESET_TO_VALUE) {
        neurons->voltages[i] = (uint32_t)parameters->reset_voltage;
    } else if (reset == SPIKERIG_SUBTRACT) {
        neurons->voltages[i] -= (uint32_t)parameters->threshold;
    }
}

/* Update the neurons from `first` to before `end`. `stride` is 1 if each has its own parameters, and 0 if not. */
NOT_INLINED void update(const neuron_arrays *neurons, const spikerig_parameters *parameters, uint32_t stride,
                        uint32_t first, uint32_t end)
{
    uint32_t *currents = neurons->currents;
    uint32_t *voltages = neurons->voltages;
    for (uint32_t i = first; i != end; i++, parameters += stride) {
        uint32_t charged = decayed_plus(voltages[i], parameters->voltage_decay, parameters->voltage_bias) + currents[i];
        currents[i] = decayed_plus(currents[i], parameters->current_decay, parameters->current_bias);
        int is_small = charged + NEVER_SATURATED < 2 * NEVER_SATURATED;
        if (is_small && (int32_t)charged <= parameters->threshold) {
            voltages[i] = charged;
        } else {
            settle(neurons, parameters, i, charged);
        }
    }
}

static void clear(uint32_t *words, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        words[i] = 0;
    }
}

static void emit_values(const spikerig_population *population, const int32_t *values, uint32_t *row)
{
    for (uint32_t i = 0; i < population->size; i++) {
        row[i] = (uint32_t)clipped(values[i], population->lowest, population->highest);
    }
}

static void update_population(const uint32_t *network, uint32_t *state, uint32_t index)
{
    const spikerig_population *population = spikerig_populations(network) + index;
    const spikerig_parameters *parameters = (const spikerig_parameters *)(network + population->parameters);
    neuron_arrays neurons;
    neurons.population = population;
    neurons.currents = state + population->currents;
    neurons.voltages = state + population->voltages;
    neurons.waits = population->waits ? state + population->waits : 0;
    neurons.row = state + spikerig_row(network, state, index, 0);

    if (population->emits_spikes) {
        clear(neurons.row, population->row_words);
    }
    if (population->n_sharing == 1) {
        update(&neurons, parameters, 1, 0, population->size);
    } else {
        for (uint32_t first = 0; first < population->size; first += population->n_sharing) {
            update(&neurons, parameters++, 0, first, first + population->n_sharing);
        }
    }
    if (!population->emits_spikes) {
        emit_values(population, (const int32_t *)neurons.voltages, neurons.row);
    }
}

/* The functions of spikerig.h */

void spikerig_reset(const uint32_t *network, uint32_t *state)
{
    const spikerig_header *header = spikerig_header_of(network);
    clear(state, header->n_state_words);
    for (uint32_t index = 0; index < header->n_populations; index++) {
        const spikerig_population *population = spikerig_populations(network) + index;
        if (population->is_input) {
            continue;
        }
        const spikerig_parameters *parameters = (const spikerig_parameters *)(network + population->parameters);
        for (uint32_t first = 0; first < population->size; first += population->n_sharing, parameters++) {
            for (uint32_t i = first; i < first + population->n_sharing; i++) {
                state[population->currents + i] = (uint32_t)parameters->current_bias;
                state[population->voltages + i] = (uint32_t)parameters->start_voltage;
            }
        }
    }
}

void spikerig_write(const uint32_t *network, uint32_t *state, uint32_t index, const int32_t *values)
{
    const spikerig_population *population = spikerig_populations(network) + index;
    uint32_t *row = state + spikerig_row(network, state, index, 0);
    if (!population->emits_spikes) {
        emit_values(population, values, row);
        return;
    }
    clear(row, population->row_words);
    for (uint32_t i = 0; i < population->size; i++) {
        row[i / 32] |= (uint32_t)(values[i] > 0) << i % 32;
    }
}

void spikerig_step(const uint32_t *network, uint32_t *state)
{
    uint32_t n_populations = spikerig_header_of(network)->n_populations;
    const spikerig_population *populations = spikerig_populations(network);
    const spikerig_projection *projection = spikerig_projections(network);
    for (uint32_t index = 0; index < n_populations; index++) {
        if (populations[index].is_input) {
            continue;
        }
        for (uint32_t i = 0; i < populations[index].n_projections; i++) {
            project(network, state, projection++, populations + index);
        }
        update_population(network, state, index);
    }
    for (uint32_t index = 0; index < n_populations; index++) {
        uint32_t next_row = state[index] + 1;
        state[index] = next_row < populations[index].n_rows ? next_row : 0;
    }
}

void spikerig_read(const uint32_t *network, const uint32_t *state, uint32_t index, int32_t *values)
{
    const spikerig_population *population = spikerig_populations(network) + index;
    const uint32_t *row = state + spikerig_row(network, state, index, 1);
    for (uint32_t i = 0; i < population->size; i++) {
        values[i] = (int32_t)(population->emits_spikes ? row[i / 32] >> i % 32 & 1 : row[i]);
    }
}
