/* The check of a network that has come from outside. The runtime trusts its offsets and sizes, so each is bounded here.
 *
 * A network that passes may still compute nonsense. It cannot touch other memory, divide by zero or loop for ever.
 */
#include "check.h"

#include "spikerig_layout.h"

#define MAX_SIZE ((uint32_t)1 << 24)  /* a sparse synapse names its target in 24 bits */
#define MAX_WORDS ((uint32_t)1 << 29) /* so that no count of bytes overflows */
#define WORDS(type) (sizeof(type) / sizeof(uint32_t))

static uint64_t product(uint32_t a, uint32_t b)
{
    return (uint64_t)a * b;
}

static uint32_t n_blocks(uint32_t size)
{
    return (size + SPIKERIG_BLOCK - 1) / SPIKERIG_BLOCK;
}

static int is_size(uint32_t size)
{
    return size >= 1 && size <= MAX_SIZE;
}

static int is_in_network(const spikerig_header *header, uint32_t offset, uint64_t n_words)
{
    return offset <= header->n_words && n_words <= header->n_words - offset;
}

static int has_weight_bytes(const spikerig_header *header, const spikerig_projection *projection, uint64_t n_bytes)
{
    return is_in_network(header, projection->weights, n_bytes / 4 + (n_bytes % 4 != 0));
}

/* The cursors at the start of the state are used as indices, so no array may overlap them. */
static int is_in_state(const spikerig_header *header, uint32_t offset, uint64_t n_words)
{
    uint32_t end = header->n_state_words;
    return offset >= header->n_populations && offset <= end && n_words <= end - offset;
}

static int population_is_sound(const spikerig_header *header, const spikerig_population *population)
{
    uint32_t size = population->size;
    uint32_t row_words = population->emits_spikes ? (size + 31) / 32 : size;
    if (!is_size(size) || population->row_words != row_words || population->n_rows == 0
        || !is_in_state(header, population->rows, product(population->n_rows, row_words))) {
        return 0;
    }
    if (population->is_input) {
        return population->n_projections == 0;
    }
    if (population->n_sharing == 0 || size % population->n_sharing != 0) {
        return 0;
    }
    uint64_t parameter_words = product(size / population->n_sharing, WORDS(spikerig_parameters));
    return is_in_network(header, population->parameters, parameter_words)
           && is_in_state(header, population->currents, n_blocks(size) * SPIKERIG_BLOCK)
           && is_in_state(header, population->voltages, size)
           && (population->waits == 0 || is_in_state(header, population->waits, size));
}

static int sparse_is_sound(const uint32_t *network, const spikerig_projection *projection, uint32_t n_sources,
                           uint32_t n_targets)
{
    const spikerig_header *header = spikerig_header_of(network);
    if (!is_in_network(header, projection->detail, n_sources + 1)) {
        return 0;
    }
    const uint32_t *first = network + projection->detail;
    for (uint32_t source = 0; source < n_sources; source++) {
        if (first[source] > first[source + 1]) {
            return 0;
        }
    }
    uint32_t n_synapses = first[n_sources];
    if (!is_in_network(header, projection->weights, n_synapses)) {
        return 0;
    }
    for (uint32_t i = 0; i < n_synapses; i++) {
        if (network[projection->weights + i] >> 8 >= n_targets) {
            return 0;
        }
    }
    return 1;
}

static int axis_is_sound(const spikerig_axis *axis)
{
    return is_size(axis->source_length) && is_size(axis->target_length) && is_size(axis->kernel_length)
           && axis->stride != 0;
}

/* Return how many planes of `height` by `width` make up `size`, or 0 if no whole number does. */
static uint32_t count_channels(uint32_t size, uint32_t height, uint32_t width)
{
    uint32_t n_channels = size / height / width;
    return n_channels * height * width == size ? n_channels : 0;
}

static int conv_is_sound(const uint32_t *network, const spikerig_projection *projection, uint32_t n_sources,
                         uint32_t n_targets)
{
    const spikerig_header *header = spikerig_header_of(network);
    if (!is_in_network(header, projection->detail, WORDS(spikerig_conv))) {
        return 0;
    }
    const spikerig_conv *conv = (const spikerig_conv *)(network + projection->detail);
    if (!axis_is_sound(&conv->y) || !axis_is_sound(&conv->x) || !is_size(conv->group_sources)) {
        return 0;
    }
    uint32_t source_channels = count_channels(n_sources, conv->y.source_length, conv->x.source_length);
    uint32_t target_channels = count_channels(n_targets, conv->y.target_length, conv->x.target_length);
    uint32_t n_groups = source_channels / conv->group_sources;
    uint64_t n_taps = product(conv->y.kernel_length, conv->x.kernel_length);
    uint64_t n_channel_pairs = product(source_channels, conv->group_targets);
    return target_channels != 0 && n_groups * conv->group_sources == source_channels
           && product(n_groups, conv->group_targets) == target_channels
           && n_taps <= MAX_WORDS && n_channel_pairs <= MAX_WORDS
           && has_weight_bytes(header, projection, n_taps * n_channel_pairs);
}

static int delays_are_sound(const uint32_t *network, const spikerig_projection *projection,
                            const spikerig_population *source)
{
    if (projection->delay >= source->n_rows) {
        return 0;
    }
    if (!projection->source_delays) {
        return 1;
    }
    if (!is_in_network(spikerig_header_of(network), projection->source_delays, (source->size + 3) / 4)) {
        return 0;
    }
    const uint8_t *delays = (const uint8_t *)(network + projection->source_delays);
    for (uint32_t i = 0; i < source->size; i++) {
        if (delays[i] >= source->n_rows - projection->delay) {
            return 0;
        }
    }
    return 1;
}

static int projection_is_sound(const uint32_t *network, const spikerig_projection *projection, uint32_t n_targets)
{
    const spikerig_header *header = spikerig_header_of(network);
    if (projection->source >= header->n_populations) {
        return 0;
    }
    const spikerig_population *source = spikerig_populations(network) + projection->source;
    if (!delays_are_sound(network, projection, source)) {
        return 0;
    }
    switch (projection->kind) {
    case SPIKERIG_DENSE:
        return has_weight_bytes(header, projection, product(n_blocks(n_targets) * SPIKERIG_BLOCK, source->size));
    case SPIKERIG_SPARSE:
        return sparse_is_sound(network, projection, source->size, n_targets);
    case SPIKERIG_ONE_TO_ONE:
        return source->size == n_targets && projection->detail <= 1
               && has_weight_bytes(header, projection, projection->detail ? n_targets : 1);
    case SPIKERIG_CONV:
        return conv_is_sound(network, projection, source->size, n_targets);
    default:
        return 0;
    }
}

static int header_is_sound(const spikerig_header *header, uint32_t n_words)
{
    uint64_t table_words = product(header->n_populations, WORDS(spikerig_population))
                           + product(header->n_projections, WORDS(spikerig_projection));
    return header->format == SPIKERIG_FORMAT && header->n_words <= n_words && header->n_words <= MAX_WORDS
           && header->n_state_words <= MAX_WORDS && is_in_network(header, WORDS(spikerig_header), table_words);
}

int network_is_sound(const uint32_t *network, uint32_t n_words)
{
    if (n_words < WORDS(spikerig_header) || !header_is_sound(spikerig_header_of(network), n_words)) {
        return 0;
    }
    const spikerig_header *header = spikerig_header_of(network);
    const spikerig_population *populations = spikerig_populations(network);
    int has_input = 0; /* without one, nothing would limit the number of steps that a request runs */
    for (uint32_t index = 0; index < header->n_populations; index++) {
        if (!population_is_sound(header, populations + index)) {
            return 0;
        }
        has_input |= populations[index].is_input != 0;
    }

    uint32_t next = 0;
    for (uint32_t index = 0; index < header->n_populations; index++) {
        for (uint32_t i = 0; i < populations[index].n_projections; i++, next++) {
            if (next >= header->n_projections
                || !projection_is_sound(network, spikerig_projections(network) + next, populations[index].size)) {
                return 0;
            }
        }
    }
    return has_input;
}
