/* Walks strided arrays, a cache-sized tile at a time, and runs a variant's steps on each tile. */

enum { MAX_DIMS = 64, TILE = 512, CACHE_LINE = 64 };
typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Format;

/* A step along an axis moves `to` bytes in the output, and `from` in the source: positions of a
 * draw, or bytes of an array. */
typedef struct {
    size_t size;
    ptrdiff_t to;
    uint64_t from;
} Axis;

/* Axes run from the innermost outwards. */
typedef struct {
    int dims;
    Axis axes[MAX_DIMS];
    char *to;
    uint64_t from;
} Walk;

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }
INLINE ptrdiff_t width_of(Format format) { return format == FLOAT32 ? 4 : 2; }

static void swap_axes(Walk *walk, int i, int j) {
    Axis axis = walk->axes[i];
    walk->axes[i] = walk->axes[j];
    walk->axes[j] = axis;
}

/* Order and merge the axes so that the first runs through the source, as far as it can, and the
 * second has the shortest steps in the output. Leaves at least two. */
static void simplify(Walk *walk) {
    Axis *axes = walk->axes;
    for (int i = 1; i < walk->dims; i++) /* Subtracting 1 sorts a step of 0 last. */
        for (int j = i; j > 0 && axes[j].from - 1 < axes[j - 1].from - 1; j--)
            swap_axes(walk, j, j - 1);
    int dims = 0;
    for (int i = 0; i < walk->dims; i++) {
        Axis *inner = dims ? &axes[dims - 1] : NULL;
        if (inner && axes[i].from == inner->from * inner->size &&
            axes[i].to == inner->to * (ptrdiff_t)inner->size)
            inner->size *= axes[i].size;
        else if (axes[i].size > 1)
            axes[dims++] = axes[i];
    }
    for (int i = 2; i < dims; i++)
        if (llabs(axes[i].to) < llabs(axes[1].to)) swap_axes(walk, 1, i);
    while (dims < 2) axes[dims++] = (Axis){1, 0, 1};
    walk->dims = dims;
}

/* Move to the next index of the axes from `first` outwards. Returns 0 after the last. */
static int advance(Walk *walk, size_t *index, int first) {
    for (int i = first; i < walk->dims; i++) {
        Axis axis = walk->axes[i];
        ptrdiff_t steps = ++index[i] < axis.size ? 1 : 1 - (ptrdiff_t)axis.size;
        walk->to += steps * axis.to;
        walk->from += (uint64_t)steps * axis.from;
        if (steps == 1) return 1;
        index[i] = 0;
    }
    return 0;
}

static void copy_float32(const char *restrict in, size_t count, char *restrict out) {
    memcpy(out, in, 4 * count);
}

static Cast *narrowing(const Variant *v, Format to) {
    return to == FLOAT32 ? copy_float32 : to == BFLOAT16 ? v->to_bfloat16 : v->to_float16;
}

typedef struct {
    const Variant *variant;
    Transform transform;
    uint32_t key[4];
    Format format;
} Draw;

/* Row r of a tile is words[starts[r]] onwards. Returns how many words there are, gaps included. */
static size_t tile_words(const Draw *draw, Axis columns, Axis rows, uint64_t position,
                         uint32_t *words, size_t *starts) {
    uint64_t last = position + columns.size - 1;
    if (rows.size == 1 && columns.from == 1 && position >> 34 == last >> 34) {
        size_t count = last / 4 - position / 4 + 1;
        draw->variant->philox_run(position / 4, count, draw->key, words);
        starts[0] = position % 4;
        return 4 * count;
    }
    _Alignas(CACHE_LINE) uint64_t blocks[TILE + PADDING];
    size_t count = 0;
    for (size_t r = 0; r < rows.size; r++) {
        uint64_t first = position + r * rows.from;
        size_t added = columns.from == 1 ? (first % 4 + columns.size + 3) / 4 : columns.size;
        if (columns.from == 1)
            for (size_t i = 0; i < added; i++) blocks[count + i] = first / 4 + i;
        else
            for (size_t i = 0; i < added; i++) blocks[count + i] = (first + i * columns.from) / 4;
        starts[r] = columns.from == 1 ? 4 * count + first % 4 : count;
        count += added;
    }
    memset(blocks + count, 0, PADDING * sizeof *blocks);
    draw->variant->philox(blocks, count, draw->key, words);
    if (columns.from == 1) return 4 * count;
    /* Each element had a block to itself, and needs one word of it. */
    for (size_t r = 0, i = 0; r < rows.size; r++)
        for (size_t c = 0; c < columns.size; c++, i++)
            words[i] = words[4 * i + (position + r * rows.from + c * columns.from) % 4];
    return count;
}

INLINE void scatter(const char *in, const size_t *starts, Axis columns, Axis rows, char *out,
                    size_t width) {
    for (size_t c = 0; c < columns.size; c++, in += width, out += columns.to)
        for (size_t r = 0; r < rows.size; r++)
            memcpy(out + (ptrdiff_t)r * rows.to, in + starts[r] * width, width);
}

/* Lets the memory system fetch a tile's cache lines while its values are being computed. */
INLINE void prefetch(const char *out, Axis along, Axis across, ptrdiff_t width) {
    if (along.to != width) return;
    for (size_t line = 0; line < across.size; line++, out += across.to)
        for (size_t byte = 0; byte < along.size * width; byte += CACHE_LINE)
            __builtin_prefetch(out + byte, 1);
}

static void draw_tile(const Draw *draw, Axis columns, Axis rows, uint64_t position, char *out) {
    prefetch(out, columns, rows, width_of(draw->format));
    prefetch(out, rows, columns, width_of(draw->format));
    _Alignas(CACHE_LINE) uint32_t words[4 * (TILE + PADDING)];
    _Alignas(CACHE_LINE) float values[2 * TILE]; /* A short row can be half gaps. */
    size_t starts[TILE / 4], count = tile_words(draw, columns, rows, position, words, starts);
    const Variant *variant = draw->variant;
    Shape *shape = draw->transform.upper ? variant->normal : variant->uniform;
    if (draw->format == FLOAT32 && columns.to == 4 && rows.size == 1 && count == columns.size &&
        count % PADDING == 0 && (uintptr_t)out % 4 == 0) {
        shape(words, count, draw->transform, (float *)out);
        return;
    }
    shape(words, count, draw->transform, values);

    Cast *narrow = narrowing(variant, draw->format);
    if (columns.to == width_of(draw->format)) {
        for (size_t r = 0; r < rows.size; r++)
            narrow((char *)(values + starts[r]), columns.size, out + (ptrdiff_t)r * rows.to);
    } else if (draw->format == FLOAT32) {
        scatter((char *)values, starts, columns, rows, out, 4);
    } else {
        narrow((char *)values, count, (char *)words);
        scatter((char *)words, starts, columns, rows, out, 2);
    }
}

static void draw_all(const Draw *draw, Walk walk) {
    simplify(&walk);
    Axis columns = walk.axes[0], rows = walk.axes[1];
    /* For a transposed output, tiles are tall enough to write whole cache lines. */
    int transposed = rows.size > 1 && llabs(rows.to) < llabs(columns.to);
    size_t width = least(columns.size, transposed ? TILE / 32 : TILE);
    size_t height = TILE / ((width + 3) / 4 * 4), index[MAX_DIMS] = {0};
    do {
        for (size_t r = 0; r < rows.size; r += height)
            for (size_t c = 0; c < columns.size; c += width)
                draw_tile(draw, (Axis){least(width, columns.size - c), columns.to, columns.from},
                          (Axis){least(height, rows.size - r), rows.to, rows.from},
                          walk.from + r * rows.from + c * columns.from,
                          walk.to + (ptrdiff_t)r * rows.to + (ptrdiff_t)c * columns.to);
    } while (advance(&walk, index, 2));
}

/* Returns 0, having written nothing, unless rows are contiguous on both sides. */
static int convert_all(const Variant *v, Format from, Format to, Walk walk) {
    simplify(&walk);
    Axis row = walk.axes[0];
    if (row.from != (uint64_t)width_of(from) || row.to != width_of(to)) return 0;
    Cast *widen = from == BFLOAT16 ? v->from_bfloat16 : v->from_float16, *narrow = narrowing(v, to);
    size_t index[MAX_DIMS] = {0};
    do {
        const char *in = (const char *)(uintptr_t)walk.from;
        if (from == FLOAT32)
            narrow(in, row.size, walk.to);
        else if (to == FLOAT32)
            widen(in, row.size, walk.to);
        else
            for (size_t i = 0; i < row.size; i += TILE) {
                _Alignas(CACHE_LINE) char wide[4 * TILE];
                widen(in + 2 * i, least(TILE, row.size - i), wide);
                narrow(wide, least(TILE, row.size - i), walk.to + 2 * i);
            }
    } while (advance(&walk, index, 1));
    return 1;
}
