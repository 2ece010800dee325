//! Launches of `cached.cu`.

use ftc_ir::op::{Attention, Cached, Scan};

use super::module::Constants;
use super::site::{SWEEP_THREADS, Site, Sweep, arguments};
use super::{Base, Step, mamba};

const _: () = assert!(Attention::MAX_HEAD_SIZE <= SWEEP_THREADS, "a block has a thread for each channel of a head");

pub(super) fn constants() -> Constants {
    vec![("MAX_STATES", Scan::MAX_STATES)]
}

pub(super) fn lower(site: &Site, op: Cached) -> Vec<Step> {
    let (operands, y, cache) = (&site.inputs[1..], site.outputs[0], site.outputs[1]);
    let by_channels = Sweep::new(y.float(), y.cols.div_ceil(SWEEP_THREADS));
    match op {
        Cached::Attention(op) => attend(site, op),
        Cached::Convolve(op) => {
            let (_, fields) = mamba::convolution(op, operands);
            vec![by_channels.launch("cached_convolve", arguments![fields, cache, y], site.bytes())]
        }
        Cached::Scan => {
            let arguments = [mamba::fields(operands), arguments![cache, y]].concat();
            vec![by_channels.launch("cached_scan", arguments, site.bytes())]
        }
    }
}

fn attend(site: &Site, Attention { heads, kv_heads, head_size, scale, window, .. }: Attention) -> Vec<Step> {
    let [cache, q, k, v, positions] = std::array::from_fn(|input| site.inputs[input]);
    let (room, out) = (cache.rows.room, site.outputs[0]);
    let window = window.map_or(room, |window| window.min(room));
    let store = arguments![k.rows, k.cols, room, k, v, positions, cache, Base::Scalars];
    let attend = arguments![q.rows, heads, kv_heads, head_size, window, room, scale.0, q, positions, cache, out];
    let by_heads = Sweep { threads: head_size.next_multiple_of(32), ..Sweep::new(q.float(), q.rows.room * heads) };
    vec![
        Sweep::by_rows(k).launch("cache_keys", store, 4 * k.bytes()),
        by_heads.launch("cached_attention", attend, 2 * q.bytes() + cache.bytes()),
    ]
}
