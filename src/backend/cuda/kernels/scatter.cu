// Scatter-add as a gather: each row of the result adds up its own updates, in a fixed order, so bits repeat.
//
// The indices are cut into `parts` of equal length. A row that occurs at least `frequent` times gets one of `slots`,
// and its updates are first summed part by part, side by side.

struct ScatterShape {
    int count, rows, inner, parts, frequent, slots;
};

// What is known of a row. It starts as zeros.
struct Occurrences {
    int from_end;  // Its first position, counted from the end.
    int end;       // One past its last.
    int count;
    int slot;      // One more than its slot, if it has one.
};

// `owners` starts as zeros too. It gets the number of slots in use, and then the row of each.
template <class Index>
DEVICE void find_rows(ScatterShape shape, Index threads, int* survey, int* owners, const i64* index) {
    const Index position = thread_index<Index>();
    if (position >= threads) return;
    const i64 row = index[position];
    if (row < 0 || row >= shape.rows) return;
    Occurrences* found = (Occurrences*)survey + row;
    atomicMax(&found->from_end, shape.count - (int)position);
    atomicMax(&found->end, (int)position + 1);
    if (shape.slots > 0 && atomicAdd(&found->count, 1) == shape.frequent - 1) {
        found->slot = atomicAdd(owners, 1) + 1;
        owners[found->slot] = row;
    }
}

// A warp handles 32 * V neighbouring elements of one row. Returns the first of this thread's.
template <int V, class Index> DEVICE int take_column(Index& rest, int inner) {
    const int lane = take(rest, 32);
    return (take(rest, (inner / V + 31) / 32) * 32 + lane) * V;
}

// Adds the updates of a row at the positions `start..end`. The warp looks at 32 indices at a time.
template <class Index, int V, class T>
DEVICE void add_updates(
    Wide<T> (&sums)[V], const T* updates, int inner, bool inside, const i64* index, int row, int start, int end
) {
    for (const int lane = threadIdx.x % 32; start < end; start += 32) {
        u32 hits = __ballot_sync(0xffffffffu, start + lane < end && index[start + lane] == row);
        while (inside && hits != 0) {
            // Several loads are under way at once, or the row would wait for each in turn.
            constexpr int ahead = 4;
            Wide<T> terms[ahead][V] = {};
            EACH(k, ahead) {
                if (hits != 0) load_all(terms[k], updates + (Index)(start + __ffs(hits) - 1) * inner);
                hits &= hits - 1;
            }
            EACH(k, ahead) EACH(j, V) sums[j] += terms[k][j];
        }
    }
}

// Writes `partial`, which is [outer, slot, part, inner], for the slots in use.
template <class Index, int V, class T>
DEVICE void sum_parts(
    ScatterShape shape, Index threads, Wide<T>* partial, const T* updates, const i64* index, const int* owners
) {
    Index rest = thread_index<Index>();
    if (rest >= threads) return;
    const int column = take_column<V>(rest, shape.inner);
    Wide<T>* to = partial + rest * shape.inner + column;
    const int part = take(rest, shape.parts), slot = take(rest, shape.slots);
    if (slot >= owners[0]) return;
    const int length = (shape.count + shape.parts - 1) / shape.parts, start = part * length;
    Wide<T> sums[V] = {};
    add_updates<Index>(sums, updates + rest * shape.count * shape.inner + column, shape.inner, column < shape.inner,
                       index, owners[1 + slot], start, start + min(length, shape.count - start));
    if (column < shape.inner) store_all(to, sums);
}

template <class Index, int V, class T>
DEVICE void scatter_add(
    ScatterShape shape, Index threads, T* out, const T* updates, const i64* index, const int* survey,
    const Wide<T>* partial
) {
    Index rest = thread_index<Index>();
    if (rest >= threads) return;
    const int column = take_column<V>(rest, shape.inner);
    T* to = out + rest * shape.inner + column;
    const int row = take(rest, shape.rows);
    const bool inside = column < shape.inner;
    const Occurrences found = ((const Occurrences*)survey)[row];

    Wide<T> sums[V] = {}, terms[V];
    if (shape.slots == 0 || found.slot == 0) {
        add_updates<Index>(sums, updates + rest * shape.count * shape.inner + column, shape.inner, inside, index, row,
                           shape.count - found.from_end, found.end);
    } else if (inside) {
        const Wide<T>* from = partial + (rest * shape.slots + found.slot - 1) * shape.parts * shape.inner + column;
#pragma unroll 4
        for (int part = 0; part < shape.parts; part++) {
            load_all(terms, from + (Index)part * shape.inner);
            EACH(j, V) sums[j] += terms[j];
        }
    }
    if (inside) store_all(to, sums);
}
