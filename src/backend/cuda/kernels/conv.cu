// Convolution's own kernels; cuBLAS does the matmuls. Images are [n, height, width, channels].
// A thread handles V neighbouring channels. Geometry arrives as constants, so divisions by it are cheap.

struct ConvAxis {
    int inputs, outputs, taps, stride, padding, dilation;

    // The input cell under a tap of an output's window, or -1 in the padding.
    DEVICE int input(int output, int tap) const {
        const int cell = output * stride + tap * dilation - padding;
        return cell >= 0 && cell < inputs ? cell : -1;
    }

    // The output whose window has this tap on an input cell, or -1.
    DEVICE int output(int input, int tap) const {
        const int start = input + padding - tap * dilation;
        return start >= 0 && start % stride == 0 && start / stride < outputs ? start / stride : -1;
    }
};

// `channels` counts those of one group.
struct ConvShape {
    ConvAxis down, across;
    int groups, channels;
};

// im2col: writes [pixel, group, tap row, tap column, channel] for the output pixels from `first_pixel` on.
template <class Index, int V, class T>
DEVICE void unfold(ConvShape shape, Index threads, T* patches, const T* image, Index first_pixel) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    Index rest = thread;
    const int channel = take(rest, shape.channels / V) * V;
    const int tap_column = take(rest, shape.across.taps);
    const int tap_row = take(rest, shape.down.taps);
    const int group = take(rest, shape.groups);
    rest += first_pixel;
    const int column = shape.across.input(take(rest, shape.across.outputs), tap_column);
    const int row = shape.down.input(take(rest, shape.down.outputs), tap_row);

    typedef typename Pack<T, V>::Bits Bits;
    Bits bits = {};
    if (row >= 0 && column >= 0) {
        const Index pixel = (rest * shape.down.inputs + row) * shape.across.inputs + column;
        bits = *(const Bits*)(image + (pixel * shape.groups + group) * shape.channels + channel);
    }
    ((Bits*)patches)[thread] = bits;
}

// col2im: each input cell gathers its gradient from the patches that cover it, and is rounded once.
template <class Index, int V, class T>
DEVICE void fold(ConvShape shape, Index threads, T* image, const Wide<T>* patches) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    Index rest = thread;
    const int channel = take(rest, shape.channels / V) * V;
    const int group = take(rest, shape.groups);
    const int column = take(rest, shape.across.inputs);
    const int row = take(rest, shape.down.inputs);

    Wide<T> sums[V] = {}, terms[V];
    for (int tap_row = 0; tap_row < shape.down.taps; tap_row++) {
        const int out_row = shape.down.output(row, tap_row);
        if (out_row < 0) continue;
        for (int tap_column = 0; tap_column < shape.across.taps; tap_column++) {
            const int out_column = shape.across.output(column, tap_column);
            if (out_column < 0) continue;
            const Index pixel = (rest * shape.down.outputs + out_row) * shape.across.outputs + out_column;
            const Index patch = pixel * shape.groups + group;
            const Index tap = (patch * shape.down.taps + tap_row) * shape.across.taps + tap_column;
            load_all(terms, patches + tap * shape.channels + channel);
            EACH(j, V) sums[j] += terms[j];
        }
    }
    store_all(image + thread * V, sums);
}

// A convolution with one channel in and out of each group, or with `Backward` its input's gradient.
// The filter is [tap row, tap column, group].
template <class Index, int V, bool Backward, class T>
DEVICE void depthwise(ConvShape shape, Index threads, T* to, const T* from, const T* filter) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const ConvAxis down = shape.down, across = shape.across;
    const int height = Backward ? down.outputs : down.inputs;
    const int width = Backward ? across.outputs : across.inputs;
    Index rest = thread;
    const int group = take(rest, shape.groups / V) * V;
    const int to_column = take(rest, Backward ? across.inputs : across.outputs);
    const int to_row = take(rest, Backward ? down.inputs : down.outputs);

    Wide<T> sums[V] = {}, cells[V], weights[V];
    for (int tap_row = 0; tap_row < down.taps; tap_row++) {
        const int row = Backward ? down.output(to_row, tap_row) : down.input(to_row, tap_row);
        if (row < 0) continue;
        for (int tap = 0; tap < across.taps; tap++) {
            const int column = Backward ? across.output(to_column, tap) : across.input(to_column, tap);
            if (column < 0) continue;
            load_all(cells, from + ((rest * height + row) * width + column) * shape.groups + group);
            load_all(weights, filter + ((Index)tap_row * across.taps + tap) * shape.groups + group);
            EACH(j, V) sums[j] = fma(cells[j], weights[j], sums[j]);
        }
    }
    store_all(to + thread * V, sums);
}

// One element of a convolution or of a gradient, term by term, for cuDNN's trial. Its geometry arrives at run time,
// and its filter is [output channel, tap row, tap column, input channel].
struct ConvReference {
    ConvAxis down, across;
    int images, groups, ins, outs, written;

    static DEVICE ConvAxis axis(const u64* at) {
        return {(int)at[0], (int)at[1], (int)at[2], (int)at[3], (int)at[4], (int)at[5]};
    }

    DEVICE ConvReference(const u64* at)
        : down(axis(at)), across(axis(at + 6)), images(at[12]), groups(at[13]), ins(at[14]), outs(at[15]),
          written(at[16]) {}

    DEVICE u64 at_x(u64 image, int row, int column, int channel) const {
        return ((image * down.inputs + row) * across.inputs + column) * groups * ins + channel;
    }

    DEVICE u64 at_filter(u64 out, int tap_row, int tap, int in) const {
        return ((out * down.taps + tap_row) * across.taps + tap) * ins + in;
    }

    DEVICE u64 at_y(u64 image, int row, int column, int channel) const {
        return ((image * down.outputs + row) * across.outputs + column) * groups * outs + channel;
    }

    template <class T> DEVICE float share(u64 element, int lane, const T* x, const T* filter, const T* y) const {
        return written == 1 ? of_filter(element, lane, x, y) : of_image(element, lane, x, filter, y);
    }

    template <class T> DEVICE float of_image(u64 rest, int lane, const T* x, const T* filter, const T* y) const {
        const bool forward = written == 2;
        const int channel = take(rest, forward ? outs : ins);
        const int group = take(rest, groups);
        const int to_column = take(rest, forward ? across.outputs : across.inputs);
        const int to_row = take(rest, forward ? down.outputs : down.inputs);
        float sum = 0;
        for (int tap_row = 0; tap_row < down.taps; tap_row++) {
            const int row = forward ? down.input(to_row, tap_row) : down.output(to_row, tap_row);
            for (int tap = 0; row >= 0 && tap < across.taps; tap++) {
                const int column = forward ? across.input(to_column, tap) : across.output(to_column, tap);
#pragma unroll 1
                for (int other = lane; column >= 0 && other < (forward ? ins : outs); other += 32) {
                    const int in = forward ? other : channel, out = group * outs + (forward ? channel : other);
                    const T* cell = forward ? x + at_x(rest, row, column, group * ins + in)
                                            : y + at_y(rest, row, column, out);
                    sum += widen(*cell) * widen(filter[at_filter(out, tap_row, tap, in)]);
                }
            }
        }
        return sum;
    }

    template <class T> DEVICE float of_filter(u64 rest, int lane, const T* x, const T* y) const {
        const int in = take(rest, ins);
        const int tap = take(rest, across.taps);
        const int tap_row = take(rest, down.taps);
        const int out = rest, channel = out / outs * ins + in;
        float sum = 0;
#pragma unroll 1
        for (u64 pixel = lane; pixel < (u64)images * down.outputs * across.outputs; pixel += 32) {
            u64 image = pixel;
            const int column = across.input(take(image, across.outputs), tap);
            const int row = down.input(take(image, down.outputs), tap_row);
            if (row < 0 || column < 0) continue;
            sum += widen(x[at_x(image, row, column, channel)]) * widen(y[pixel * groups * outs + out]);
        }
        return sum;
    }
};
