//! The values of the flags. Only parsed numbers and addresses ever reach a rule.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

/// One port, or a range with both ends in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Ports(u16, u16);

impl Ports {
    pub(super) fn contains(self, port: u16) -> bool {
        (self.0..=self.1).contains(&port)
    }
}

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self(first, last)),
            _ => Err(format!(
                "{text:?} is not a port from 1 to 65535, or a range like 8000-8100"
            )),
        }
    }
}

/// As iptables writes it.
impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(first, last) if first == last => write!(f, "{first}"),
            Self(first, last) => write!(f, "{first}:{last}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Cidr(pub(super) IpNet);

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let single = || text.parse::<IpAddr>().map(IpNet::from);
        let block = text.parse().or_else(|_| single()).map_err(|_| {
            format!("{text:?} is not an IP address, or a block like 10.0.0.0/8 or fd00::/8")
        })?;
        if block.addr().to_canonical() != block.addr() {
            return Err(format!(
                "no packet has the address {text}; write it as IPv4"
            ));
        }
        // `10.1.2.3/8` may be a slip for one host, and would exempt sixteen million.
        if block != block.trunc() {
            return Err(format!(
                "{text} has bits beyond its prefix; write {} for the block, or {} for the host",
                block.trunc(),
                block.addr()
            ));
        }
        Ok(Self(block))
    }
}

/// Values between commas. It may be empty, as a template's unset value is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl<T: FromStr<Err = String>> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = text.split(',').map(str::trim);
        let items = items.filter(|item| !item.is_empty()).map(str::parse);
        items.collect::<Result<_, _>>().map(Self)
    }
}

/// The values of every use of a flag.
pub(super) fn all<T: Copy>(lists: &[List<T>]) -> impl Iterator<Item = T> {
    lists.iter().flat_map(|list| list.0.iter().copied())
}

/// An include list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Selection<T> {
    Everything,
    Only(Vec<T>),
}

impl<T: FromStr<Err = String>> FromStr for Selection<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "*" => Ok(Self::Everything),
            "none" => Ok(Self::Only(Vec::new())),
            _ => match text.parse()? {
                // An unset variable must not turn capture off.
                List(items) if items.is_empty() => {
                    Err("the list is empty; write `*` to capture everything, or `none`".to_owned())
                }
                List(items) => Ok(Self::Only(items)),
            },
        }
    }
}

/// The values of every use of an include flag, or `None` if one of them is `*`.
pub(super) fn included<T: Copy>(selections: &[Selection<T>]) -> Option<Vec<T>> {
    let mut all = Vec::new();
    for selection in selections {
        match selection {
            Selection::Everything => return None,
            Selection::Only(items) => all.extend(items),
        }
    }
    Some(all)
}

/// A packet mark, in decimal or after `0x`.
pub(super) fn mark(text: &str) -> Result<u32, String> {
    let number = match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    // Every unmarked packet has the mark 0.
    let mark = number.ok().filter(|&mark| mark != 0);
    mark.ok_or_else(|| "give a number above 0, like 1337 or 0x539".to_owned())
}
