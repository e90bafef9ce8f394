//! Metrics of the data path's limits.

use std::sync::Arc;

use culvert_net::{Limit, LimitHits, Quota};
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;

use super::exposition::{Family, Samples, describe, pairs};

const HITS: Family = (
    "culvert_limit_hits_total",
    "Times that a limit refused or cut something.",
);
const USED: Family = (
    "culvert_limit_used",
    "What the process holds of a limited resource.",
);
const MAXIMUM: Family = (
    "culvert_limit_maximum",
    "The most that the process may hold.",
);

pub(crate) struct LimitMetrics {
    hits: Arc<LimitHits>,
    quotas: Vec<(Limit, Quota)>,
    desc: Desc,
}

impl LimitMetrics {
    pub(crate) fn new(
        hits: Arc<LimitHits>,
        quotas: Vec<(Limit, Quota)>,
    ) -> prometheus::Result<Self> {
        let desc = describe(HITS)?;
        Ok(Self { hits, quotas, desc })
    }
}

impl Collector for LimitMetrics {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.desc]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let (mut out, labels) = (Samples::default(), |limit: Limit| {
            pairs([("limit", limit.label())])
        });
        for limit in Limit::ALL {
            out.add(HITS, labels(limit), self.hits.count(limit) as f64);
        }
        for (limit, quota) in &self.quotas {
            out.add(USED, labels(*limit), quota.held() as f64);
            out.add(MAXIMUM, labels(*limit), quota.cap() as f64);
        }
        out.into_families()
    }
}
