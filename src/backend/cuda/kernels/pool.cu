// Pooling over [n, height, width, channels] images. A thread handles V neighbouring channels.

struct Span {
    int begin, end;
};

// With `size` 0 the windows share out the input evenly.
struct PoolAxis {
    int inputs, outputs, size, stride, pad_before, pad_after;

    // The input cells in an output's window.
    DEVICE Span cells(int output) const {
        if (size == 0) return share(output, inputs, outputs);
        const int begin = output * stride - pad_before;
        return {min(max(begin, 0), inputs), min(max(begin + size, 0), inputs)};
    }

    // The outputs whose windows hold an input cell.
    DEVICE Span windows(int cell) const {
        if (size == 0) return share(cell, outputs, inputs);
        const int padded = cell + pad_before;
        return {padded < size ? 0 : (padded - size) / stride + 1, min(padded / stride + 1, outputs)};
    }

    // What this axis adds to an average's divisor.
    DEVICE int extent(int output, bool exclusive) const {
        if (size == 0 || exclusive) return cells(output).end - cells(output).begin;
        return max(min(size, pad_before + inputs + pad_after - output * stride), 0);
    }

    static DEVICE Span share(i64 index, int total, int parts) {
        return {(int)(index * total / parts), (int)(((index + 1) * total + parts - 1) / parts)};
    }
};

struct PoolShape {
    PoolAxis down, across;
    int channels;
    bool exclusive;

    DEVICE int divisor(int row, int column) const {
        return max(down.extent(row, exclusive) * across.extent(column, exclusive), 1);
    }
};

// `Winners` is a max pool that gives the place of each maximum in its image, for the gradient.
enum Pooling { Average, Largest, Winners };

template <class Index, int V, Pooling Kind, class Out, class T>
DEVICE void pool(PoolShape shape, Index threads, Out* y, const T* x) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    Index rest = thread;
    const int channel = take(rest, shape.channels / V) * V;
    const int out_column = take(rest, shape.across.outputs);
    const int out_row = take(rest, shape.down.outputs);
    const Span rows = shape.down.cells(out_row), columns = shape.across.cells(out_column);
    const T* image = x + rest * shape.down.inputs * shape.across.inputs * shape.channels + channel;

    const float lowest = __uint_as_float(0xff7fffff);
    Wide<T> results[V], cells[V];
    int winners[V];
    fill(results, Wide<T>(Kind == Average ? 0 : lowest));
    fill(winners, -1);
    for (int row = rows.begin; row < rows.end; row++) {
        for (int column = columns.begin; column < columns.end; column++) {
            const int place = row * shape.across.inputs + column;
            const bool first = row == rows.begin && column == columns.begin;
            load_all(cells, image + (Index)place * shape.channels);
            EACH(j, V) {
                if (Kind == Average) {
                    results[j] += cells[j];
                } else if (first || (results[j] == results[j] && !(cells[j] <= results[j]))) {
                    results[j] = cells[j];
                    winners[j] = place;
                }
            }
        }
    }
    if constexpr (Kind == Winners) {
        i64 places[V];
        EACH(j, V) places[j] = winners[j];
        store_all(y + thread * V, places);
    } else {
        if (Kind == Average) EACH(j, V) results[j] /= shape.divisor(out_row, out_column);
        store_all(y + thread * V, results);
    }
}

// Each input cell gathers from the windows that hold it. An average has no `winners`.
template <class Index, int V, Pooling Kind, class T>
DEVICE void pool_gradient(PoolShape shape, Index threads, T* x_grad, const T* y_grad, const int* winners = 0) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    Index rest = thread;
    const int channel = take(rest, shape.channels / V) * V;
    const int column = take(rest, shape.across.inputs);
    const int row = take(rest, shape.down.inputs);
    const Span out_rows = shape.down.windows(row), out_columns = shape.across.windows(column);

    Wide<T> sums[V] = {}, terms[V];
    for (int out_row = out_rows.begin; out_row < out_rows.end; out_row++) {
        for (int out_column = out_columns.begin; out_column < out_columns.end; out_column++) {
            const Index pixel = (rest * shape.down.outputs + out_row) * shape.across.outputs + out_column;
            const Index at = pixel * shape.channels + channel;
            load_all(terms, y_grad + at);
            if constexpr (Kind == Average) {
                EACH(j, V) sums[j] += terms[j] / shape.divisor(out_row, out_column);
            } else {
                i64 places[V];
                load_all(places, winners + at);
                EACH(j, V) if (places[j] == row * shape.across.inputs + column) sums[j] += terms[j];
            }
        }
    }
    store_all(x_grad + thread * V, sums);
}
