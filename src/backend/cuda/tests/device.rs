//! Copies, graphs, threads and errors.

use super::super::Cuda;
use super::{Case, cuda};
use crate::backend::{Address, Device, ExecutableId};
use crate::ir::DType::Int64;
use crate::kernel::Expr;

/// An executable that adds the number at the first address to the one at the second, which starts at 0.
fn accumulator(cuda: &mut Cuda) -> (ExecutableId, [Address; 2]) {
    let mut case = Case::default();
    let (term, total) = (case.alloc(Int64, &[]), case.alloc(Int64, &[]));
    case.map(&total, Expr::load(&total) + &term);
    let region = cuda.alloc(16).unwrap();
    let addresses = [0, 8].map(|offset| Address { region, offset });
    cuda.write(addresses[0], &[0; 16]).unwrap();
    (cuda.load(&case.dispatches(), &addresses).unwrap(), addresses)
}

fn number(cuda: &mut Cuda, address: Address) -> i64 {
    let mut bytes = [0; 8];
    cuda.read(&mut [(address, &mut bytes)]).unwrap();
    i64::from_le_bytes(bytes)
}

#[test]
#[ignore = "needs CUDA"]
fn each_run_happens_once_and_sees_the_write_before_it() {
    let mut cuda = cuda();
    let (executable, [term, total]) = accumulator(&mut cuda);
    for value in [1i64, 10, 100] {
        cuda.write(term, &value.to_le_bytes()).unwrap();
        cuda.run(executable).unwrap();
    }
    assert_eq!(number(&mut cuda, total), 111);
    assert_eq!(cuda.profile(executable).unwrap().len(), 1);
    assert_eq!(number(&mut cuda, total), 211);
}

#[test]
#[ignore = "needs CUDA"]
fn copies_may_span_several_pages_of_pinned_memory() {
    let mut cuda = cuda();
    let bytes: Vec<u8> = (0..9_000_001).map(|i| (i % 251) as u8).collect();
    let (region, empty) = (cuda.alloc(bytes.len() + 3).unwrap(), cuda.alloc(0).unwrap());
    let [head, body] = [0, 3].map(|offset| Address { region, offset });
    cuda.write(head, b"abc").unwrap();
    cuda.write(body, &bytes).unwrap();
    let (mut three, mut rest) = ([0; 3], vec![0; bytes.len()]);
    let nothing = Address { region: empty, offset: 0 };
    cuda.read(&mut [(body, &mut rest), (nothing, &mut []), (head, &mut three)]).unwrap();
    assert!(&three == b"abc" && rest == bytes);
    assert!(cuda.write(nothing, &[1]).is_err());
}

#[test]
#[ignore = "needs CUDA"]
fn a_prefetch_never_overwrites_one_that_is_still_to_be_handed_over() {
    let mut cuda = cuda();
    let (executable, [term, total]) = accumulator(&mut cuda);
    let values = [1i64, 10, 100, 1000].map(|value| bytes::Bytes::from(value.to_le_bytes().to_vec()));
    // With no wait in between, and each time beside bytes that are never written.
    for value in &values {
        cuda.prefetch(vec![values[3].slice(..4), value.clone()]);
        cuda.write(term, value).unwrap();
        cuda.run(executable).unwrap();
    }
    // The stand-in runs a stream only when it is waited for, so this lets the uploads go as early as they may.
    cuda.prefetch.stream.synchronize().unwrap();
    assert_eq!(number(&mut cuda, total), 1111);
    assert!(cuda.prefetch.spare_bytes() > 0);
    cuda.alloc(1).unwrap();
    assert_eq!(cuda.prefetch.spare_bytes(), 0);
}

#[test]
#[ignore = "needs CUDA"]
fn devices_move_between_threads_and_work_side_by_side() {
    let workers = [1i64, 2, 3].map(|value| {
        let mut cuda = cuda();
        std::thread::spawn(move || {
            for _ in 0..10 {
                let (executable, [term, total]) = accumulator(&mut cuda);
                cuda.write(term, &value.to_le_bytes()).unwrap();
                (0..3).for_each(|_| cuda.run(executable).unwrap());
                assert_eq!(number(&mut cuda, total), 3 * value);
                cuda.unload(executable);
                cuda.free(total.region);
            }
        })
    });
    workers.into_iter().for_each(|worker| worker.join().unwrap());
}

#[test]
#[ignore = "needs CUDA"]
fn a_missing_gpu_and_a_lack_of_memory_are_explained() {
    let message = Cuda::new(999).err().unwrap().to_string();
    assert!(message.starts_with("there is no GPU 999"), "{message}");
    let message = cuda().alloc(1 << 50).unwrap_err().to_string();
    assert!(message.starts_with("the GPU is out of memory: 1125899906842624 more bytes"), "{message}");
}

#[test]
fn the_probe_agrees_with_opening_a_gpu() {
    let findings = super::super::probe();
    let problem =
        findings.iter().find_map(|finding| finding.outcome.clone().err()).map(|error| error.to_string());
    let refusal = Cuda::new(0).err().map(|error| error.to_string());
    assert_eq!(refusal.is_some(), problem.is_some());
    if super::super::library::open_driver().is_err_and(|stub| stub.is_none()) {
        assert_eq!(refusal, problem);
        assert!(
            refusal.unwrap().starts_with("no NVIDIA driver was found (libcuda.so.1); install NVIDIA driver")
        );
    }
}
