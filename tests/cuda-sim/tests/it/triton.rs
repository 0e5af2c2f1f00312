//! Tensor-core kernels that Triton compiled, whose layouts owe nothing to this project's reading of the PTX ISA.

use cudarc::driver::{CudaSlice, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::support::{Gpu, HALVES, Half, random};

/// Runs a kernel of `tests/triton`, which takes inputs, an output and sizes.
fn run(name: &str, grid: [usize; 2], inputs: &[Vec<u16>], output_len: usize, sizes: &[usize]) -> Vec<f32> {
    let ptx =
        std::fs::read_to_string(format!("{}/tests/triton/{name}.ptx", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let loads = |transposed| {
        ptx.lines().any(|line| line.starts_with("ldmatrix") && line.contains(".trans") == transposed)
    };
    assert!(
        ptx.contains("mma.sync.aligned.m16n8k16")
            && ptx.contains("cp.async.cg")
            && ptx.contains("wait_group")
    );
    // An operand needs `.trans` unless it is contiguous along k.
    assert_eq!([loads(false), loads(true)], [!name.ends_with("_tn"), !name.ends_with("_nt")], "{name}");
    let shared_mem_bytes =
        ptx.lines().find_map(|line| line.strip_prefix("// shared ")).unwrap().parse().unwrap();

    let gpu = Gpu::new();
    let module = gpu.context.load_module(Ptx::from_src(ptx)).unwrap();
    let kernel = module.load_function(name.split('_').next().unwrap()).unwrap();
    let inputs: Vec<_> = inputs.iter().map(|input| gpu.upload(input)).collect();
    let output: CudaSlice<f32> = gpu.unwritten(output_len);
    let sizes: Vec<_> = sizes.iter().map(|&size| size as u32).collect();
    let mut launch = gpu.stream.launch_builder(&kernel);
    inputs.iter().for_each(|input| _ = launch.arg(input));
    launch.arg(&output);
    sizes.iter().for_each(|size| _ = launch.arg(size));
    // Triton adds two pointers to scratch memory, which these kernels do not use.
    launch.arg(&0u64).arg(&0u64);
    let grid_dim = (grid[0].div_ceil(32) as u32, grid[1].div_ceil(32) as u32, 1);
    // SAFETY: the arguments match the kernel.
    unsafe { launch.launch(LaunchConfig { grid_dim, block_dim: (64, 1, 1), shared_mem_bytes }) }.unwrap();
    gpu.download(&output)
}

/// Multiples of 1/64 from -1 to 1, which both formats hold, and whose sums of products are exact in fp32.
fn values(seed: u64, len: usize) -> Vec<f32> {
    random(seed).take(len).map(|bits| (bits % 129) as f32 / 64.0 - 1.0).collect()
}

#[test]
#[ignore = "needs CUDA"]
fn pipelined_products_are_exact_in_every_transpose() {
    // Every side ends in half a tile, and k takes each stage of the pipeline more than once.
    let (m, n, k) = (48, 80, 208);
    let (a, b) = (values(1, m * k), values(2, k * n));
    for half @ Half { name, .. } in HALVES {
        for layout in ["nn", "nt", "tn", "tt"] {
            let left = |row, at| a[if layout.starts_with('t') { at * m + row } else { row * k + at }];
            let right = |at, column| b[if layout.ends_with('t') { column * k + at } else { at * n + column }];
            let product = |index| (0..k).map(|at| left(index / n, at) * right(at, index % n)).sum();
            let expected: Vec<f32> = (0..m * n).map(product).collect();
            let inputs = [&a, &b].map(|values| half.encode(values));
            let found = run(&format!("matmul_{name}_{layout}"), [m, n], &inputs, m * n, &[m, n, k]);
            assert!(found == expected, "{name} {layout}");
        }
    }
}

#[test]
#[ignore = "needs CUDA"]
fn attention_feeds_one_product_to_the_next() {
    let (length, head) = (144, 32);
    let [q, k, v] = [3, 4, 5].map(|seed| values(seed, length * head));
    for half @ Half { name, rounding_error, .. } in HALVES {
        let inputs = [&q, &k, &v].map(|values| half.encode(values));
        let found = run(&format!("attention_{name}"), [length, 1], &inputs, length * head, &[length]);
        for (query, found) in q.chunks(head).zip(found.chunks(head)) {
            let weight = |key: &[f32]| query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>().exp2();
            let weights: Vec<_> = k.chunks(head).map(weight).collect();
            let total: f32 = weights.iter().sum();
            for (column, found) in found.iter().enumerate() {
                let terms =
                    || weights.iter().zip(v.chunks(head)).map(|(weight, v)| weight / total * v[column]);
                // The kernel rounds each weight once to 16 bits.
                let bound = terms().map(f32::abs).sum::<f32>() * rounding_error + 1e-6;
                let expected: f32 = terms().sum();
                assert!((found - expected).abs() <= bound, "{name}: {found} for {expected}");
            }
        }
    }
}
