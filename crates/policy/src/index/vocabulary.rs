//! Turns a request into the atoms that are true of it.

use culvert_proto::head::Head;
use foldhash::HashMap;
use serde_json::{Map, Value as Json};

use super::Atom;
use super::facts::{Claims, Facts, claim_strings};
use super::namespaces::Namespaces;
use super::networks::Networks;
use super::strings::{Pairs, Strings};
use super::templates::Templates;
use crate::normalize::lower_case;
use crate::resource::rule::{Address, Attribute, Text, Value};

#[derive(Default)]
pub(crate) struct Vocabulary {
    /// One for each of the fixed attributes that some rule uses.
    tables: Vec<Table>,
    headers: HashMap<Box<[u8]>, Strings>,
    claims: ClaimTree,
}

enum Table {
    Text(Text, Strings),
    Templates(Templates),
    Address(Address, Networks),
    Port(HashMap<u16, Atom>),
    Namespace(Namespaces),
    ServiceAccount(Pairs),
    RequestPrincipal(Pairs),
}

#[derive(Default)]
struct ClaimTree {
    values: Strings,
    members: HashMap<Box<str>, Self>,
}

/// The entries of `$values` that have one shape, with what they hold.
macro_rules! of_shape {
    ($values:expr, $shape:pat => $inner:expr) => {
        $values.iter().filter_map(|(value, atom)| match value {
            $shape => Some(($inner, *atom)),
            _ => None,
        })
    };
}

impl Vocabulary {
    pub(super) fn add(&mut self, attribute: &Attribute, values: &HashMap<&Value, Atom>) {
        let strings = || Strings::new(of_shape!(values, Value::Pattern(pattern) => pattern));
        let pairs = || Pairs::new(of_shape!(values, Value::Pair(pair) => &**pair));
        let table = match attribute {
            Attribute::Text(text) => {
                let templates = Templates::new(of_shape!(values, Value::Template(text) => &**text));
                self.tables.extend(templates.map(Table::Templates));
                Table::Text(*text, strings())
            }
            Attribute::Address(address) => Table::Address(
                *address,
                Networks::new(of_shape!(values, Value::Network(net) => *net)),
            ),
            Attribute::Port => Table::Port(of_shape!(values, Value::Port(port) => *port).collect()),
            Attribute::Namespace => Table::Namespace(Namespaces::new(
                of_shape!(values, Value::Glob(glob) => &**glob),
            )),
            Attribute::ServiceAccount => Table::ServiceAccount(pairs()),
            Attribute::RequestPrincipal => Table::RequestPrincipal(pairs()),
            Attribute::Header(name) => {
                self.headers
                    .insert(name.as_str().as_bytes().into(), strings());
                return;
            }
            Attribute::Claim(path) => {
                let tree = path.iter().fold(&mut self.claims, |tree, name| {
                    tree.members.entry(name.clone()).or_default()
                });
                tree.values = strings();
                return;
            }
        };
        self.tables.push(table);
    }

    /// Replaces `atoms` with those that are true of `facts`, sorted and distinct.
    pub(crate) fn find(&self, facts: &Facts<'_>, atoms: &mut Vec<Atom>) {
        atoms.clear();
        for table in &self.tables {
            table.find(facts, atoms);
        }
        if let Some(request) = facts.request.filter(|_| !self.headers.is_empty()) {
            self.find_in_headers(request, atoms);
        }
        if let Some(claims) = &facts.claims {
            self.claims.find(claims.object, Some(claims), atoms);
        }
        atoms.sort_unstable();
        atoms.dedup();
    }

    fn find_in_headers(&self, request: &Head, atoms: &mut Vec<Atom>) {
        for field in request.fields() {
            if let Some(table) = self.headers.get(&*lower_case(field.name)) {
                table.find(field.value, |atom| atoms.push(atom));
            }
        }
    }
}

impl Table {
    fn find(&self, facts: &Facts<'_>, atoms: &mut Vec<Atom>) {
        match self {
            Self::Text(attribute, table) => {
                if let Some(text) = facts.text(*attribute) {
                    table.find(&text, |atom| atoms.push(atom));
                }
            }
            Self::Templates(table) => {
                if let Some(path) = facts.text(Text::Path) {
                    table.find(&path, atoms);
                }
            }
            Self::Address(attribute, table) => table.find(facts.address(*attribute), atoms),
            Self::Port(table) => atoms.extend(table.get(&facts.port())),
            Self::Namespace(table) => {
                table.find(facts.principal().unwrap_or_default().as_bytes(), atoms)
            }
            Self::ServiceAccount(table) => {
                facts.service_accounts(|namespace, name| table.find(namespace, name, atoms))
            }
            Self::RequestPrincipal(table) => {
                if let Some((issuer, subject)) = facts.claims.and_then(|claims| claims.principal())
                {
                    table.find(issuer, subject, atoms);
                }
            }
        }
    }
}

impl ClaimTree {
    /// `top` is given at the top level only, where some claims are split on spaces.
    fn find(&self, object: &Map<String, Json>, top: Option<&Claims<'_>>, atoms: &mut Vec<Atom>) {
        let visit = |(name, tree, claim): (&str, &Self, &Json)| match claim {
            Json::Object(inner) => tree.find(inner, None, atoms),
            _ => claim_strings(
                claim,
                top.is_some_and(|claims| claims.is_spaced(name)),
                |text| {
                    tree.values.find(text.as_bytes(), |atom| atoms.push(atom));
                },
            ),
        };
        if self.members.len() < object.len() {
            let present = self
                .members
                .iter()
                .filter_map(|(name, tree)| Some((&**name, tree, object.get(&**name)?)));
            present.for_each(visit);
        } else {
            let tested = object
                .iter()
                .filter_map(|(name, claim)| Some((&**name, self.members.get(&**name)?, claim)));
            tested.for_each(visit);
        }
    }
}
