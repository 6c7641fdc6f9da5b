//! Stable sorts that share one copy of the algorithm. `std` makes a copy for each use, and those
//! were an eighth of the library.

use std::cmp::Ordering;

pub fn by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let order = sorted_indices(items.len(), &|a, b| compare(&items[a], &items[b]));
    rearrange(order, &mut |a, b| items.swap(a, b));
}

/// Calls `key` once for each item.
pub fn by_key<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    let keys: Vec<K> = items.iter().map(key).collect();
    let order = sorted_indices(items.len(), &|a, b| keys[a].cmp(&keys[b]));
    rearrange(order, &mut |a, b| items.swap(a, b));
}

/// For a B-tree, whose `collect` brings another copy of the sort.
pub fn into_tree<T, Tree: Default + Extend<T>>(items: impl Iterator<Item = T>) -> Tree {
    let mut tree = Tree::default();
    tree.extend(items);
    tree
}

#[inline(never)]
fn sorted_indices(length: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..length).collect();
    indices.sort_by(|&a, &b| compare(a, b));
    indices
}

/// Brings item `order[place]` to each place, one cycle of the permutation at a time.
#[inline(never)]
fn rearrange(mut order: Vec<usize>, swap: &mut dyn FnMut(usize, usize)) {
    for start in 0..order.len() {
        let mut place = start;
        loop {
            let source = std::mem::replace(&mut order[place], place);
            if source == start {
                break;
            }
            swap(place, source);
            place = source;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn agrees_with_the_standard_sort() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in 0..200 {
            let mut ours: Vec<(u8, usize)> = (0..length).map(|nth| (rng.u8(..9), nth)).collect();
            let mut standard = ours.clone();
            super::by_key(&mut ours, |item| item.0);
            standard.sort_by_key(|item| item.0);
            assert_eq!(ours, standard);
        }
    }
}
