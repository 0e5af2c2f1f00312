// Scatter-add as a gather: each row of the result adds up its own updates, in order, so bits repeat.

struct ScatterShape {
    int count, rows, inner;
};

// Notes between which positions each row occurs among the indices, so that most rows need no search.
// `spans` starts as zeros. A row's pair is its first position, counted from the end, and one past its last.
template <class Index> DEVICE void find_spans(ScatterShape shape, Index threads, int* spans, const i64* index) {
    const Index position = thread_index<Index>();
    if (position >= threads) return;
    const i64 row = index[position];
    if (row < 0 || row >= shape.rows) return;
    atomicMax(spans + 2 * row, shape.count - (int)position);
    atomicMax(spans + 2 * row + 1, (int)position + 1);
}

// A warp handles 32 * V neighbouring elements of one row, and looks at 32 indices at a time.
template <class Index, int V, class T>
DEVICE void scatter_add(
    ScatterShape shape, Index threads, T* out, const T* updates, const i64* index, const int* spans
) {
    Index rest = thread_index<Index>();
    if (rest >= threads) return;
    const int lane = take(rest, 32);
    const int column = (take(rest, (shape.inner / V + 31) / 32) * 32 + lane) * V;
    const int row = take(rest, shape.rows);
    const bool inside = column < shape.inner;
    const int end = spans[2 * (Index)row + 1];

    Wide<T> sums[V] = {};
    for (int start = shape.count - spans[2 * (Index)row]; start < end; start += 32) {
        u32 hits = __ballot_sync(0xffffffffu, start + lane < end && index[start + lane] == row);
        while (inside && hits != 0) {
            // Several loads are under way at once, or a frequent row would wait for each in turn.
            constexpr int ahead = 4;
            Wide<T> terms[ahead][V] = {};
            EACH(k, ahead) {
                const Index update = rest * shape.count + start + __ffs(hits) - 1;
                if (hits != 0) load_all(terms[k], updates + update * shape.inner + column);
                hits &= hits - 1;
            }
            EACH(k, ahead) EACH(j, V) sums[j] += terms[k][j];
        }
    }
    if (inside) store_all(out + (rest * shape.rows + row) * shape.inner + column, sums);
}
