//! Which targets share their figures.

use std::collections::HashMap;

use culvert_results::{Endpoint, MAX_ENDPOINTS, redact};

use super::spec::Spec;

/// For the targets beyond the limit.
const OTHERS: &str = "others";
const MAX_NAME: usize = 300;

/// The endpoints, as yet without figures, and the number of each target's. `methods` are those that
/// the targets are sent with.
///
/// A target without a name is known by its method and its URL as written, so that no value of a
/// placeholder shows. With `one_origin`, that leaves out the host, and runs against two
/// deployments have the same endpoints.
pub(crate) fn group(
    specs: &[Spec],
    methods: &[&str],
    one_origin: bool,
) -> (Vec<Endpoint>, Vec<u16>) {
    let request = |index: usize, with_query: bool| {
        let spec = &specs[index];
        let url = redact::url(&spec.url);
        let url = match url.split_once("://") {
            Some((_, rest)) if one_origin => rest.find(['/', '?']).map_or("/", |at| &rest[at..]),
            _ => &url,
        };
        let url = url
            .split(|c| (c == '?' && !with_query) || (matches!(c, '?' | ';') && spec.is_recorded))
            .next();
        let request = format!("{} {}", methods[index], url.unwrap_or_default());
        crate::log::printable(&request[..request.floor_char_boundary(MAX_NAME)])
    };
    let names = |with_query| {
        let name = |(index, spec): (usize, &Spec)| {
            (spec.name.clone()).unwrap_or_else(|| request(index, with_query))
        };
        Vec::from_iter(specs.iter().enumerate().map(name))
    };
    let mut names = match names(true) {
        whole if first_uses(&whole).len() <= MAX_ENDPOINTS => whole,
        _ => names(false),
    };
    let mut kept = first_uses(&names);
    if kept.len() > MAX_ENDPOINTS {
        log!(
            Warning,
            "The targets have {} different names, so those beyond {} share the name {OTHERS:?}",
            kept.len(),
            MAX_ENDPOINTS - 1
        );
        kept.sort_by_key(|&index| specs[index].name.is_none());
        let kept = kept[..MAX_ENDPOINTS - 1]
            .iter()
            .map(|&index| names[index].clone());
        let kept: std::collections::HashSet<_> = kept.collect();
        (names.iter_mut().filter(|name| !kept.contains(*name))).for_each(|it| *it = OTHERS.into());
    }

    let mut endpoints = Vec::from_iter(first_uses(&names).into_iter().map(|index| Endpoint {
        name: names[index].clone(),
        request: (specs[index].name.as_ref()).map_or(String::new(), |_| request(index, true)),
        ..Endpoint::default()
    }));
    let numbers: HashMap<_, _> = endpoints.iter().map(|it| &*it.name).zip(0..).collect();
    let numbers = Vec::from_iter(names.iter().map(|name| numbers[&**name]));
    let mut weights = vec![0; endpoints.len()];
    for (spec, &number) in specs.iter().zip(&numbers) {
        weights[usize::from(number)] += spec.weight();
    }
    let total = weights.iter().sum::<u64>() as f64;
    for (endpoint, weight) in endpoints.iter_mut().zip(weights) {
        endpoint.share = Some(weight as f64 / total);
    }
    (endpoints, numbers)
}

/// Where each name first comes.
fn first_uses(names: &[String]) -> Vec<usize> {
    let mut seen = std::collections::HashSet::new();
    Vec::from_iter((0..names.len()).filter(|&index| seen.insert(&names[index])))
}
