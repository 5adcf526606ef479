/* How a network is laid out in its array of words. Only the runtime and the firmware need this file.
 *
 * The array begins with a header, the populations in the order in which they are updated, and the projections in the
 * order of their targets. Weights and parameters follow. An offset counts words from the start of the network or of
 * the state. Bytes are packed into words with the lowest first, so the processor must be little-endian.
 *
 * A "row" is what a population emits in one step: a bit for each spike, or a word for each value. Each population keeps
 * its latest rows in a ring, from which delayed projections read. Word i of the state is the cursor of population i:
 * the number of the row that the next step writes.
 */
#ifndef SPIKERIG_LAYOUT_H
#define SPIKERIG_LAYOUT_H

#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The spikerig runtime needs a little-endian processor."
#endif

#define SPIKERIG_FORMAT 0x01424E53u /* the letters SNB, and version 1 */
#define SPIKERIG_BLOCK 8u           /* dense weights are stored for this many targets at a time */

typedef struct {
    uint32_t format;
    uint32_t n_words;
    uint32_t n_state_words;
    uint32_t n_populations;
    uint32_t n_projections;
    uint32_t hash[8]; /* names this array, so that a host need not send it twice */
} spikerig_header;

enum { SPIKERIG_RESET_TO_VALUE, SPIKERIG_SUBTRACT, SPIKERIG_SUBTRACT_LATE };

/* A unit that emits values is a neuron whose threshold is out of reach, and which emits its voltage. */
typedef struct {
    uint32_t size;
    uint32_t is_input;
    uint32_t emits_spikes;
    int32_t lowest; /* what is emitted is clipped to this range */
    int32_t highest;
    uint32_t rows; /* offset in the state */
    uint32_t n_rows;
    uint32_t row_words;
    /* The rest is unused in an input. */
    uint32_t n_projections; /* that end here */
    uint32_t currents;      /* offset in the state. The size is rounded up to whole blocks. */
    uint32_t voltages;      /* offset in the state */
    uint32_t waits;         /* offset in the state, or 0: the steps for which a spike still affects each neuron */
    uint32_t parameters;    /* offset in the network */
    uint32_t n_sharing;     /* this many neurons in a row share one set of parameters */
    uint32_t reset;
    uint32_t wait_after_spike; /* the refractory period, or 1 for a late subtraction */
} spikerig_population;

/* A decay is the share that is kept, in units of 2^-30. */
typedef struct {
    int32_t current_decay;
    int32_t current_bias;
    int32_t voltage_decay;
    int32_t voltage_bias;
    int32_t threshold;
    int32_t reset_voltage;
    int32_t start_voltage;
} spikerig_parameters;

/* Every weight is one byte. A wider weight is split among several projections, whose scales differ. */
enum {
    SPIKERIG_DENSE,      /* weights plus 128, as [block of targets][source][target in the block] */
    SPIKERIG_SPARSE,     /* a word for each synapse: the target in the top 24 bits, and the weight below */
    SPIKERIG_ONE_TO_ONE, /* a weight for each neuron, or one for all */
    SPIKERIG_CONV        /* weights as [source channel][kernel row][kernel column][target channel in the group] */
};

typedef struct {
    uint32_t kind;
    uint32_t source;
    uint32_t delay;
    uint32_t source_delays; /* 0, or the offset of a byte for each source of spikes, which is added to the delay */
    uint32_t scale;   /* multiplies every weight, modulo 2^32 */
    uint32_t weights; /* offset in the network */
    /* Sparse: the offset of a table of each source's first synapse, which ends with the number of synapses.
     * One to one: 1 if each neuron has its own weight, and 0 if not. Convolution: the offset of a spikerig_conv. */
    uint32_t detail;
} spikerig_projection;

/* The geometry of a convolution along the rows, or along the columns. */
typedef struct {
    uint32_t source_length;
    uint32_t target_length;
    uint32_t kernel_length;
    uint32_t stride;
    uint32_t padding;
    uint32_t dilation;
} spikerig_axis;

typedef struct {
    uint32_t group_sources; /* in channels */
    uint32_t group_targets;
    spikerig_axis y;
    spikerig_axis x;
} spikerig_conv;

static inline const spikerig_header *spikerig_header_of(const uint32_t *network)
{
    return (const spikerig_header *)network;
}

static inline const spikerig_population *spikerig_populations(const uint32_t *network)
{
    return (const spikerig_population *)(spikerig_header_of(network) + 1);
}

static inline const spikerig_projection *spikerig_projections(const uint32_t *network)
{
    return (const spikerig_projection *)(spikerig_populations(network) + spikerig_header_of(network)->n_populations);
}

/* Return the offset in the state of the row that is `age` behind a population's cursor. `age` is at most n_rows. */
static inline uint32_t spikerig_row(const uint32_t *network, const uint32_t *state, uint32_t index, uint32_t age)
{
    const spikerig_population *population = spikerig_populations(network) + index;
    uint32_t cursor = state[index];
    uint32_t row = cursor >= age ? cursor - age : cursor + population->n_rows - age;
    return population->rows + row * population->row_words;
}

#endif
