//! Files of `torch.save`.

use ftc_formats::tensors::{Dtype, TensorFiles};
use ftc_ir::Result;

use crate::support::*;

const SAMPLES: [&str; 3] = ["torch-zip.bin", "torch-legacy.bin", "torch-protocol-4.bin"];

fn open(folder: &Folder, bytes: &[u8]) -> Result<TensorFiles> {
    folder.write("weights.bin", bytes);
    TensorFiles::open([folder.path("weights.bin")])
}

fn values(files: &TensorFiles, name: &str) -> Result<Vec<f32>> {
    let mut values = vec![0.0; files.info(name).map_or(0, |info| info.elements())];
    files.read_f32(name, 0, &mut values).map(|()| values)
}

#[test]
fn tensors_that_share_a_storage_are_each_read_from_their_own_place() {
    for sample in SAMPLES {
        let files = TensorFiles::open([fixture_path(sample)]).unwrap();
        let counting = |range: std::ops::Range<u8>| Vec::from_iter(range.map(f32::from));
        for (name, shape, range) in [
            ("whole", &[3, 4][..], 0..12),
            ("tied", &[3, 4], 0..12),
            ("rows", &[2, 4], 4..12),
            ("parameter", &[1, 3], 9..12),
            ("marked_tensor", &[4], 0..4),
            ("marked_parameter", &[4], 4..8),
            ("half", &[5], 0..5),
            ("brain", &[], 7..8),
        ] {
            assert_eq!(files.info(name).unwrap().shape, shape, "{sample}");
            assert_eq!(values(&files, name).unwrap(), counting(range), "{name} in {sample}");
        }
        assert_eq!(files.info("mask").unwrap().dtype, Dtype::BOOL);
    }
}

#[test]
fn what_is_not_a_dictionary_of_plain_tensors_is_refused_by_name() {
    let refused = |sample, words| assert_refused(TensorFiles::open([fixture_path(sample)]), words);
    refused("torch-strided.bin", &["`transposed` with strides [1, 4]", "save_pretrained"]);
    refused("torch-object.bin", &["`argparse.Namespace`", "never runs"]);
    refused("torch-nested.bin", &["`model` that is not a tensor"]);
    let folder = Folder::empty();
    assert_refused(open(&folder, b"version https://git-lfs"), &["git lfs pull"]);
    assert_refused(open(&folder, b"<html>"), &["does not start as"]);
    assert_refused(open(&folder, b"\x80\x02K\x01."), &["not one of `torch.save`"]);
    assert_refused(open(&folder, b"\x80\x02X\xff\xff\xff\xff"), &["a name is too long"]);
    assert_refused(open(&folder, &[&b"\x80\x02"[..], &vec![b'('; 1 << 21]].concat()), &["far longer"]);
    let name = [&b"X\0\x04\0\0"[..], &[b'a'; 1 << 10]].concat();
    assert_refused(open(&folder, &[&b"\x80\x02"[..], &name.repeat(1 << 14)].concat()), &["far longer"]);
}

#[test]
fn a_file_that_is_cut_or_changed_anywhere_is_refused_or_read_within_bounds() {
    let folder = Folder::empty();
    for whole in SAMPLES[..2].iter().map(|sample| fixture(sample)) {
        for at in 0..whole.len() {
            assert_refused(open(&folder, &whole[..at]), &["weights.bin", "cut short"]);
            let mut changed = whole.clone();
            changed[at] ^= 1 << (at % 8);
            let Ok(files) = open(&folder, &changed) else { continue };
            for name in files.names().filter(|name| files.info(name).unwrap().is_readable()) {
                values(&files, name).unwrap();
            }
        }
    }
}
