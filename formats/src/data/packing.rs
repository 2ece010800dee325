//! Fills sequences with whole records.

use std::cmp::Reverse;
use std::collections::BTreeSet;

/// Best fit, longest record first. Gives the record numbers pack after pack, and where each pack starts among them,
/// with their count last. Packs are in the order of their first records, and records in order within each.
pub fn pack(lengths: &[u32], capacity: usize) -> (Vec<u32>, Vec<u32>) {
    let mut records: Vec<u32> = (0..lengths.len() as u32).collect();
    records.sort_unstable_by_key(|&record| (Reverse(lengths[record as usize]), record));

    let mut by_room = BTreeSet::<(usize, u32)>::new();
    let mut pack_of = vec![0; lengths.len()];
    let mut first_record: Vec<u32> = Vec::new();
    for &record in &records {
        let length = lengths[record as usize] as usize;
        let (room, pack) = by_room.range((length, 0)..).next().copied().unwrap_or_else(|| {
            first_record.push(record);
            (capacity, first_record.len() as u32 - 1)
        });
        by_room.remove(&(room, pack));
        if room > length {
            by_room.insert((room - length, pack));
        }
        pack_of[record as usize] = pack;
        first_record[pack as usize] = first_record[pack as usize].min(record);
    }

    let leader = |record: u32| first_record[pack_of[record as usize] as usize];
    records.sort_unstable_by_key(|&record| (leader(record), record));
    let starts = (0..).zip(&records).filter(|&(_, &record)| leader(record) == record).map(|(at, _)| at);
    let starts = starts.chain([records.len() as u32]).collect();
    (records, starts)
}

#[cfg(test)]
mod tests {
    use super::pack;

    #[test]
    fn a_record_goes_where_it_fits_most_tightly() {
        // First fit would put the 1 beside the 7, and not into the last place of the pack of 5 and 4.
        assert_eq!(pack(&[1, 7, 4, 5], 10), (vec![0, 2, 3, 1], vec![0, 3, 4]));
    }

    #[test]
    fn every_record_is_packed_once_and_no_pack_overflows() {
        let lengths: Vec<u32> = (0..5000u32).map(|n| 1 + n.wrapping_mul(2_654_435_761) % 97).collect();
        let (mut records, starts) = pack(&lengths, 97);
        let packs: Vec<_> = starts.windows(2).map(|ends| &records[ends[0] as usize..ends[1] as usize]).collect();
        assert!(
            packs.iter().all(|pack| pack.is_sorted() && pack.iter().map(|&r| lengths[r as usize]).sum::<u32>() <= 97)
        );
        assert!(packs.is_sorted_by_key(|pack| pack[0]));
        assert!(packs.len() as f64 <= 1.02 * f64::from(lengths.iter().sum::<u32>()) / 97.0);
        records.sort_unstable();
        assert!(records.into_iter().eq(0..5000));
    }
}
