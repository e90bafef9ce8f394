//! A compressed trie that finds every key that a text starts with, or ends with.

use std::collections::VecDeque;
use std::ops::Range;

const WORD: usize = size_of::<u128>();

#[derive(Default)]
pub(super) struct Trie<const FROM_END: bool> {
    /// The root, then each node's children side by side.
    nodes: Vec<Node>,
    /// The byte that leads to each node, then a [`WORD`] of padding.
    leads: Vec<u8>,
    labels: Vec<u8>,
}

pub(super) type Prefixes = Trie<false>;
pub(super) type Suffixes = Trie<true>;

#[derive(Default)]
struct Node {
    label: Range<u32>,
    children: Range<u32>,
    value: Option<u32>,
}

impl<const FROM_END: bool> Trie<FROM_END> {
    /// The keys must be distinct.
    pub(super) fn new(mut entries: Vec<(Vec<u8>, u32)>) -> Self {
        let mut trie = Self::default();
        if entries.is_empty() {
            return trie;
        }
        if FROM_END {
            entries.iter_mut().for_each(|(key, _)| key.reverse());
        }
        entries.sort_unstable();

        // Nodes are made in the order in which they are queued.
        let mut queue = VecDeque::from([(&entries[..], 0)]);
        while let Some((mut group, depth)) = queue.pop_front() {
            let (first, last) = (&group[0].0, &group[group.len() - 1].0);
            let shared = first[depth..]
                .iter()
                .zip(&last[depth..])
                .take_while(|(a, b)| a == b)
                .count();
            let end = depth + shared;
            let mut node = Node {
                label: trie.store(&first[depth..end]),
                ..Node::default()
            };
            if first.len() == end {
                node.value = Some(group[0].1);
                group = &group[1..];
            }
            let made = trie.nodes.len() + 1;
            node.children.start = (made + queue.len()) as u32;
            queue.extend(
                group
                    .chunk_by(|a, b| a.0[end] == b.0[end])
                    .map(|child| (child, end)),
            );
            node.children.end = (made + queue.len()) as u32;
            trie.leads
                .push(first.get(depth).copied().unwrap_or_default());
            trie.nodes.push(node);
        }
        trie.leads.extend([0; WORD]);
        trie
    }

    fn store(&mut self, label: &[u8]) -> Range<u32> {
        let start = self.labels.len();
        self.labels.extend_from_slice(label);
        if FROM_END {
            self.labels[start..].reverse();
        }
        start as u32..self.labels.len() as u32
    }

    pub(super) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Calls `found` with the value of each key that `text` starts (or ends) with.
    pub(super) fn find(&self, text: &[u8], found: impl FnMut(u32)) {
        self.walk(text, found);
    }

    fn walk(&self, mut text: &[u8], mut found: impl FnMut(u32)) -> Option<()> {
        let mut node = self.nodes.first()?;
        text = Self::strip(text, self.label(node))?;
        loop {
            if let Some(value) = node.value {
                found(value);
            }
            let (lead, rest) = if FROM_END {
                text.split_last()?
            } else {
                text.split_first()?
            };
            node = self.child(node, *lead)?;
            text = if node.label.len() == 1 {
                rest
            } else {
                Self::strip(text, self.label(node))?
            };
        }
    }

    /// Compares a word of siblings at a time. A loop over bytes would mispredict its exit at each level.
    fn child(&self, node: &Node, lead: u8) -> Option<&Node> {
        const ONES: u128 = u128::MAX / 0xFF;
        let siblings = node.children.start as usize..node.children.end as usize;
        for start in siblings.clone().step_by(WORD) {
            let differences = u128::from_le_bytes(*self.leads[start..].first_chunk()?)
                ^ (ONES * u128::from(lead));
            // The lowest bit set here is the top bit of the first byte that is zero.
            let zeros = differences.wrapping_sub(ONES) & !differences & (ONES << 7);
            if zeros != 0 {
                return self.nodes[..siblings.end].get(start + zeros.trailing_zeros() as usize / 8);
            }
        }
        None
    }

    fn label(&self, node: &Node) -> &[u8] {
        &self.labels[node.label.start as usize..node.label.end as usize]
    }

    fn strip<'t>(text: &'t [u8], label: &[u8]) -> Option<&'t [u8]> {
        if FROM_END {
            text.strip_suffix(label)
        } else {
            text.strip_prefix(label)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_finds_its_own_key_among_many_siblings() {
        let is_key = |byte: &u8| byte % 3 != 1;
        let keys = || {
            (0..=u8::MAX)
                .filter(is_key)
                .map(|byte| (vec![b'a', byte, b'a'], byte.into()))
                .collect()
        };
        let (prefixes, suffixes) = (Prefixes::new(keys()), Suffixes::new(keys()));
        for byte in 0..=u8::MAX {
            let mut found = Vec::new();
            prefixes.find(&[b'a', byte, b'a', 0], |value| found.push(value));
            suffixes.find(&[0, b'a', byte, b'a'], |value| found.push(value));
            assert_eq!(
                found,
                vec![u32::from(byte); if is_key(&byte) { 2 } else { 0 }]
            );
        }
    }
}
