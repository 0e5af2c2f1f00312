use std::collections::BTreeMap;

use super::{Folder, assert_fails, fixture, tensors_of, with_inputs};
use crate::formats::{
    Metadata, Tensors, read_data, read_safetensors, read_safetensors_metadata, write_safetensors,
};
use crate::ir::{DType, Program, Tensor};
use crate::{Result, read_tensors};

fn counting() -> Vec<f64> {
    (0..24).map(f64::from).collect()
}

fn data(sources: &[&str], program: &Program) -> Result<Tensors> {
    let folder = fixture("formats/").display().to_string();
    let sources = Vec::from_iter(sources.iter().map(|source| source.replace('@', &folder)));
    read_data(&sources, None, program, &[]).map(tensors_of)
}

fn classifier() -> Program {
    with_inputs(&[("x", DType::Fp32, &[-1, 3, 4]), ("label", DType::Int64, &[-1, 1])])
}

#[test]
fn every_numpy_layout_gives_the_same_values() {
    let arrays = read_tensors(fixture("formats/every_layout.npz")).unwrap();
    assert_eq!(arrays.len(), 44);
    for (name, array) in arrays {
        assert_eq!((array.shape(), array.to_f64()), (&[2, 3, 4][..], counting()), "{name}");
    }
}

#[test]
fn an_archive_feeds_variables_by_name_and_its_other_arrays_are_ignored() {
    let tensors = data(&["@stored.npz"], &classifier()).unwrap();
    assert_eq!(Vec::from_iter(tensors.keys()), ["label", "x"]);
    assert_eq!((tensors["label"].to_f64(), tensors["x"].to_f64()), (vec![-1.0, 1.0], counting()));
    assert_fails(read_tensors(fixture("formats/stored.npz")), &["`classes`", "strings"]);
    let other = with_inputs(&[("labels", DType::Int64, &[-1])]);
    assert_fails(data(&["@stored.npz"], &other), &["stored.npz", "did you mean `label`?"]);
}

#[test]
fn a_named_file_overrides_the_archive() {
    let tensors = data(&["@stored.npz", "x=@fortran.npy"], &classifier()).unwrap();
    assert_eq!((tensors["x"].dtype(), tensors["x"].to_f64()), (DType::Fp64, counting()));
    assert_fails(data(&["x=@fortran.npy"], &classifier()), &["`data=label=FILE`"]);
    assert_fails(data(&["@fortran.npy"], &classifier()), &["`data=x=FILE` `data=label=FILE`"]);
    assert_fails(data(&["X=@fortran.npy"], &classifier()), &["did you mean `x`?"]);
    assert_fails(data(&["x=@fortran.npy", "x=@stored.npz"], &classifier()), &["given twice"]);
    assert_fails(data(&["x=@objects.npy"], &classifier()), &["objects.npy", "Python objects"]);
}

#[test]
fn damage_to_an_archive_is_noticed() {
    let (folder, whole) = (Folder::new(), std::fs::read(fixture("formats/stored.npz")).unwrap());
    let read = |bytes: &[u8]| data(&[folder.write("a.npz", bytes).to_str().unwrap()], &classifier());
    assert_fails(read(&whole[..whole.len() - 30]), &["a.npz", "truncated"]);
    let mut flipped = whole.clone();
    flipped[200] ^= 1;
    assert_fails(read(&flipped), &["`x`", "checksum"]);
}

#[test]
fn a_zip_bomb_is_refused_before_it_is_unpacked() {
    let mut bytes = std::fs::read(fixture("formats/every_layout.npz")).unwrap();
    // An entry of the central directory has the unpacked size at offset 24.
    let entry = bytes.windows(4).position(|window| window == b"PK\x01\x02").unwrap();
    bytes[entry + 24..entry + 28].copy_from_slice(&(3u32 << 30).to_le_bytes());
    assert_fails(read_tensors(Folder::new().write("bomb.npz", bytes)), &["unpacks to", "limit"]);
}

#[test]
fn safetensors_keep_every_dtype_and_the_metadata() {
    use DType::*;
    let folder = Folder::new();
    let base = Tensor::from_f32(&[3], &[0.0, 1.0, 1.0]).unwrap();
    let dtypes = [Bool, Fp16, Bf16, Fp32, Fp64, Int32, Int64, Uint8];
    let mut tensors = BTreeMap::from(dtypes.map(|dtype| (dtype.to_string(), base.cast(dtype))));
    tensors.insert("scalar".into(), Tensor::from_f32(&[], &[0.5]).unwrap());
    tensors.insert("empty".into(), Tensor::from_f32(&[0, 2], &[]).unwrap());
    // Too large to be read on opening.
    tensors.insert("large".into(), Tensor::from_f32(&[1 << 18], &vec![2.0; 1 << 18]).unwrap());
    let metadata = Metadata::from([("step".to_owned(), "7".to_owned())]);
    write_safetensors(&folder.path("a"), &tensors, &metadata).unwrap();
    let (read, read_metadata) = read_safetensors(&folder.path("a")).unwrap();
    assert!(read.values().all(|tensor| tensor.bytes().as_ptr().addr() % tensor.dtype().size() == 0));
    let truncated = folder.write("cut.safetensors", &folder.read("a")[..1000]);
    assert_fails(read_tensors(truncated), &["cut.safetensors", "truncated"]);
    assert_fails(read_safetensors_metadata(&folder.path("cut.safetensors")), &["truncated"]);
    assert_eq!(read_safetensors_metadata(&folder.path("a")).unwrap(), metadata);
    assert_eq!((read, read_metadata), (tensors, metadata));
}
