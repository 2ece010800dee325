//! Reading and writing safetensors files, against the `safetensors` crate's own reader and writer.

use std::fs;

use ftc_formats::tensors::{Dtype, TensorFiles, TensorWriter};
use ftc_ir::DType;
use half::{bf16, f16};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::support::*;

#[test]
fn any_range_reads_from_any_float_type() {
    let folder = Folder::empty();
    let full: Vec<f32> = (0..20_000).map(|n| (n as f32 * 0.37).sin()).collect();
    let brain: Vec<_> = full.iter().copied().map(bf16::from_f32).collect();
    let half: Vec<_> = full.iter().copied().map(f16::from_f32).collect();
    let view = |dtype, bytes| TensorView::new(dtype, vec![100, 200], bytes).unwrap();
    let views = [
        ("full", view(Dtype::F32, bytemuck::cast_slice(&full))),
        ("brain", view(Dtype::BF16, bytemuck::cast_slice(&brain))),
        ("half", view(Dtype::F16, bytemuck::cast_slice(&half))),
        ("whole", view(Dtype::I32, bytemuck::cast_slice(&full))),
    ];
    folder.write("w.safetensors", safetensors::serialize(views, None).unwrap());
    let files = TensorFiles::open([folder.path("w.safetensors")]).unwrap();
    assert!(files.names().eq(["brain", "full", "half", "whole"]));

    let exact: [(_, Vec<f32>); 3] = [
        ("brain", brain.iter().map(|x| x.to_f32()).collect()),
        ("half", half.iter().map(|x| x.to_f32()).collect()),
        ("full", full),
    ];
    for (name, values) in exact {
        let (mut wide, mut narrow) = (vec![0.0; 19_993], vec![bf16::ZERO; 19_993]);
        files.read_f32(name, 7, &mut wide).unwrap();
        files.read_bf16(name, 7, &mut narrow).unwrap();
        assert_eq!(wide, values[7..]);
        assert!(narrow.into_iter().eq(wide.into_iter().map(bf16::from_f32)));
    }
    assert_refused(files.read_f32("full", 19_999, &mut [0.0; 2]), &["[100, 200]", "w.safetensors"]);
    assert_refused(files.read_f32("whole", 0, &mut [0.0]), &["I32"]);
    assert_refused(files.read_f32("brian", 0, &mut [0.0]), &["`brian`", "`brain`"]);
}

#[test]
fn ties_round_to_even() {
    let folder = Folder::empty();
    folder.write_vector("w", "t", &[0x3f80_8000, 0x3f81_8000, 0x3f80_8001].map(f32::from_bits));
    let mut out = [bf16::ZERO; 3];
    TensorFiles::open([folder.path("w")]).unwrap().read_bf16("t", 0, &mut out).unwrap();
    assert_eq!(out.map(bf16::to_bits), [0x3f80, 0x3f82, 0x3f81]);
}

#[test]
fn a_streamed_file_is_one_that_safetensors_reads() {
    let folder = Folder::empty();
    let declared = [("z", vec![2, 1], DType::F32), ("a", vec![3], DType::Bf16)];
    let bytes: Vec<u8> = (0..14).collect();
    let mut writer = TensorWriter::create(&folder.path("w"), &declared).unwrap();
    bytes.chunks(5).for_each(|chunk| writer.write(chunk).unwrap());
    writer.finish().unwrap();
    let file = fs::read(folder.path("w")).unwrap();
    let read = SafeTensors::deserialize(&file).unwrap();
    assert_eq!((read.tensor("z").unwrap().shape(), read.tensor("a").unwrap().data()), (&[2, 1][..], &bytes[8..]));
    assert_eq!(SafeTensors::read_metadata(&file).unwrap().1.metadata().as_ref().unwrap()["format"], "pt");

    assert_refused(TensorWriter::create(&folder.path("w"), &declared).unwrap().finish(), &["0 bytes"]);
    assert_refused(TensorWriter::create(&folder.path("w"), &declared).unwrap().write(&[0; 15]), &["15 bytes"]);
}

#[test]
fn a_file_of_the_wrong_length_or_kind_is_named() {
    let folder = Folder::empty();
    folder.write_vector("w", "t", &[1.0; 4]);
    let whole = fs::read(folder.path("w")).unwrap();
    let refused = |content: &[u8], word| {
        folder.write("bad.safetensors", content);
        assert_refused(TensorFiles::open([folder.path("bad.safetensors")]), &["bad.safetensors", word]);
    };
    (0..whole.len()).for_each(|length| refused(&whole[..length], "cut short"));
    refused(&[&whole[..], &[0]].concat(), "1 byte past");
    refused(&[&whole[..8], b"?", &whole[9..]].concat(), "damaged header");
    refused(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
    refused(b"<!DOCTYPE html>", "not a safetensors file");
    assert_refused(TensorFiles::open([folder.path("w"), folder.path("w")]), &["`t` is in both"]);
}

#[test]
fn the_fingerprint_follows_names_and_values_but_not_paths() {
    let folder = Folder::empty();
    let fingerprint = |file, name, last| {
        folder.write_vector(file, name, &[vec![0.5; 999], vec![last]].concat());
        TensorFiles::open([folder.path(file)]).unwrap().sample_fingerprint().unwrap()
    };
    assert_eq!(fingerprint("a", "t", 1.0), fingerprint("b", "t", 1.0));
    assert_ne!(fingerprint("a", "t", 1.0), fingerprint("a", "u", 1.0));
    assert_ne!(fingerprint("a", "t", 1.0), fingerprint("a", "t", 2.0));
}
