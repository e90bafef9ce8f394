//! Istio's namespace values, which are globs that may match anywhere in an identity.
//!
//! A plain name is looked up by hash. Otherwise the stars cut `/ns/GLOB/` into literal pieces: the
//! glob is filed under its rarest piece, and tried in full only on identities that contain it.

use foldhash::HashMap;

use super::Atom;
use super::linear::namespace_matches;
use super::trie::Prefixes;

const LEAD: &str = "/ns/";

pub(super) struct Namespaces {
    names: HashMap<Box<[u8]>, Atom>,
    /// Pieces that start with [`LEAD`], without it. They need trying at few offsets.
    leading: Prefixes,
    floating: Prefixes,
    shelves: Vec<Vec<Glob>>,
}

struct Glob {
    atom: Atom,
    text: Box<str>,
}

impl Namespaces {
    pub(super) fn new<'g>(globs: impl IntoIterator<Item = (&'g str, Atom)>) -> Self {
        let (globs, names): (Vec<_>, Vec<_>) = globs
            .into_iter()
            .partition(|(text, _)| text.contains(['*', '/']));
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
                text: (*text).into(),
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
            names: names
                .into_iter()
                .map(|(name, atom)| (name.as_bytes().into(), atom))
                .collect(),
            leading: Prefixes::new(leading),
            floating: Prefixes::new(floating),
            shelves,
        }
    }

    pub(super) fn find(&self, identity: &[u8], atoms: &mut Vec<Atom>) {
        for (start, window) in identity.windows(LEAD.len()).enumerate() {
            if window != LEAD.as_bytes() {
                continue;
            }
            let rest = &identity[start + LEAD.len()..];
            if let Some(end) = rest.iter().position(|&byte| byte == b'/') {
                atoms.extend(self.names.get(&rest[..end]));
            }
            self.leading
                .find(rest, |shelf| self.try_shelf(shelf, identity, atoms));
        }
        if !self.floating.is_empty() {
            for start in 0..identity.len() {
                self.floating.find(&identity[start..], |shelf| {
                    self.try_shelf(shelf, identity, atoms)
                });
            }
        }
    }

    fn try_shelf(&self, shelf: u32, identity: &[u8], atoms: &mut Vec<Atom>) {
        let globs = self.shelves[shelf as usize].iter();
        atoms.extend(
            globs
                .filter(|glob| namespace_matches(&glob.text, identity))
                .map(|glob| glob.atom),
        );
    }
}
