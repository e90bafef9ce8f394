//! Istio's namespace values, which are globs that may match anywhere in an identity.
//!
//! The stars cut `/ns/GLOB/` into literal pieces. Each glob is filed under its rarest piece, and is
//! tried in full only on identities that contain that piece.

use foldhash::HashMap;

use super::Atom;
use super::trie::Prefixes;
use crate::linear::namespace_matches;

const LEAD: &str = "/ns/";

pub(super) struct Namespaces {
    /// Pieces that start with [`LEAD`], without it. They need trying at few offsets.
    leading: Prefixes,
    floating: Prefixes,
    shelves: Vec<Vec<Glob>>,
}

struct Glob {
    atom: Atom,
    /// `None` if there is no star, so that finding the one piece settles it.
    text: Option<Box<str>>,
}

impl Namespaces {
    pub(super) fn new<'g>(globs: impl IntoIterator<Item = (&'g str, Atom)>) -> Self {
        let globs: Vec<_> = globs
            .into_iter()
            .map(|(text, atom)| (format!("{LEAD}{text}/"), text, atom))
            .collect();
        let mut uses = HashMap::<&str, usize>::default();
        for piece in globs.iter().flat_map(|(whole, ..)| whole.split('*')) {
            *uses.entry(piece).or_default() += 1;
        }
        let mut shelves = HashMap::<&str, Vec<Glob>>::default();
        for (whole, text, atom) in &globs {
            let is_in_every_identity = |piece: &str| LEAD.contains(piece);
            let rarest = whole
                .split('*')
                .min_by_key(|piece| (is_in_every_identity(piece), uses[piece]));
            let glob = Glob {
                atom: *atom,
                text: text.contains('*').then(|| (*text).into()),
            };
            shelves
                .entry(rarest.unwrap_or_default())
                .or_default()
                .push(glob);
        }

        let (pieces, shelves): (Vec<_>, _) = shelves.into_iter().unzip();
        let (mut leading, mut floating) = (Vec::new(), Vec::new());
        for (piece, shelf) in pieces.into_iter().zip(0..) {
            match piece.strip_prefix(LEAD) {
                Some(rest) => leading.push((rest.into(), shelf)),
                None => floating.push((piece.into(), shelf)),
            }
        }
        Self {
            leading: Prefixes::new(leading),
            floating: Prefixes::new(floating),
            shelves,
        }
    }

    pub(super) fn find(&self, identity: &[u8], atoms: &mut Vec<Atom>) {
        let mut try_shelf = |shelf: u32| {
            let fits = |glob: &&Glob| {
                glob.text
                    .as_ref()
                    .is_none_or(|text| namespace_matches(text, identity))
            };
            atoms.extend(
                self.shelves[shelf as usize]
                    .iter()
                    .filter(fits)
                    .map(|glob| glob.atom),
            );
        };
        for (start, window) in identity.windows(LEAD.len()).enumerate() {
            if window == LEAD.as_bytes() {
                self.leading
                    .find(&identity[start + LEAD.len()..], &mut try_shelf);
            }
        }
        if !self.floating.is_empty() {
            (0..identity.len())
                .for_each(|start| self.floating.find(&identity[start..], &mut try_shelf));
        }
    }
}
