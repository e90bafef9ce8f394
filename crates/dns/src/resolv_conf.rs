//! The parts of a `resolv.conf` that the proxy follows.

use std::net::{IpAddr, SocketAddr};

/// As many as the C library reads.
const MAX_UPSTREAMS: usize = 3;

/// The servers in the text of a `resolv.conf`. A link-local one is skipped, since its interface is
/// not one of the pod's.
pub fn name_servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        words.next().filter(|word| *word == "nameserver")?;
        Some((words.next()?.parse::<IpAddr>().ok()?, 53).into())
    };
    let servers = resolv_conf.lines().filter_map(server);
    servers.take(MAX_UPSTREAMS).collect()
}

/// The suffixes that a name may lack.
#[derive(Debug, Clone, Default)]
pub struct SearchList {
    domains: Vec<String>,
    /// A name with this many dots is first tried as it is.
    ndots: usize,
}

impl SearchList {
    /// Reads the `search`, `domain` and `options ndots:` lines, of which the last count.
    pub fn new(resolv_conf: &str) -> Self {
        let (mut domains, mut ndots) = (Vec::new(), 1);
        for line in resolv_conf.lines() {
            let mut words = line
                .split(['#', ';'])
                .next()
                .unwrap_or_default()
                .split_whitespace();
            match words.next() {
                Some("search" | "domain") => {
                    let named = words.map(|it| it.trim_matches('.').to_ascii_lowercase());
                    domains = named.filter(|it| !it.is_empty()).collect();
                }
                Some("options") => {
                    let mut given = words.filter_map(|it| it.strip_prefix("ndots:")?.parse().ok());
                    ndots = given.next_back().unwrap_or(ndots);
                }
                _ => {}
            }
        }
        Self { domains, ndots }
    }

    /// The absolute names to try for `name`, in the C library's order.
    pub(crate) fn candidates(&self, name: &str) -> Vec<String> {
        if let Some(absolute) = name.strip_suffix('.') {
            return vec![absolute.to_owned()];
        }
        let mut all = Vec::from_iter(self.domains.iter().map(|it| format!("{name}.{it}")));
        let is_first = name.matches('.').count() >= self.ndots;
        all.insert(if is_first { 0 } else { all.len() }, name.to_owned());
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_few_dots_is_tried_as_it_is_last() {
        let list =
            SearchList::new("search old\nsearch a.test B.test. # c\noptions rotate ndots:2\n");
        assert_eq!(list.candidates("x.y"), ["x.y.a.test", "x.y.b.test", "x.y"]);
        assert_eq!(list.candidates("x.y.z")[0], "x.y.z");
        assert_eq!(list.candidates("x."), ["x"]);
    }

    #[test]
    fn the_first_three_name_servers_count() {
        let text = "# nameserver 192.0.2.9\r\nsearch a.test\r\nnameserver\t192.0.2.1 # ours\r\n\
                    nameserver fe80::1%eth0\nnameserver\n nameserver 2001:db8::1;theirs\n\
                    options ndots:5\nnameserver 192.0.2.2\nnameserver 192.0.2.3";
        let expected = ["192.0.2.1:53", "[2001:db8::1]:53", "192.0.2.2:53"];
        assert_eq!(name_servers(text), expected.map(|it| it.parse().unwrap()));
    }
}
