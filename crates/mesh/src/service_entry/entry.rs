//! A service that a file defines.

use std::sync::Arc;

use culvert_yaml::{Diagnostic, Severity};

use crate::{Service, ServiceName};

/// A service, and the place of the `ServiceEntry` that defines it.
#[derive(Clone, Debug)]
pub struct ServiceEntry {
    /// What the entry says. Its addresses are on the default network.
    pub service: Arc<Service>,
    pub(super) file: Arc<str>,
    pub(super) line: u32,
}

impl ServiceEntry {
    /// A problem with the entry as a whole, at its line.
    pub(crate) fn diagnostic(&self, severity: Severity, problem: &str) -> Diagnostic {
        let ServiceName {
            namespace, name, ..
        } = &*self.service.name;
        let message = format!("ServiceEntry {namespace}/{name}: {problem}");
        Diagnostic::new(severity, &self.file, message).on_line(self.line)
    }
}
