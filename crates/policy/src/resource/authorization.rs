//! Reads an AuthorizationPolicy's rules.

use std::sync::LazyLock;

use culvert_yaml::{Node, Reader, quoted};

use super::metadata::forbid_dry_run;
use super::rule::{Action, Address, Attribute, Clause, Condition, Entry, Policy, Rule, Text};
use super::value::{self, Context};
use super::{Metadata, Options, lints};

const ACTIONS: [(&str, Action); 4] = [
    ("ALLOW", Action::Allow),
    ("DENY", Action::Deny),
    ("AUDIT", Action::Audit),
    ("CUSTOM", Action::Custom),
];

/// A `from` or `to` list.
struct Side {
    list: &'static str,
    entry: &'static str,
    /// Each field's name, its negation's name and what they test.
    fields: Vec<(&'static str, &'static str, Attribute)>,
    names: Vec<&'static str>,
}

static SIDES: LazyLock<[Side; 2]> = LazyLock::new(|| {
    let source = vec![
        (
            "principals",
            "notPrincipals",
            Attribute::Text(Text::Principal),
        ),
        (
            "requestPrincipals",
            "notRequestPrincipals",
            Attribute::RequestPrincipal,
        ),
        ("namespaces", "notNamespaces", Attribute::Namespace),
        (
            "serviceAccounts",
            "notServiceAccounts",
            Attribute::ServiceAccount,
        ),
        (
            "trustDomains",
            "notTrustDomains",
            Attribute::Text(Text::TrustDomain),
        ),
        (
            "ipBlocks",
            "notIpBlocks",
            Attribute::Address(Address::Source),
        ),
        (
            "remoteIpBlocks",
            "notRemoteIpBlocks",
            Attribute::Address(Address::Remote),
        ),
    ];
    let operation = vec![
        ("hosts", "notHosts", Attribute::Text(Text::Host)),
        ("ports", "notPorts", Attribute::Port),
        ("methods", "notMethods", Attribute::Text(Text::Method)),
        ("paths", "notPaths", Attribute::Text(Text::Path)),
    ];
    [("from", "source", source), ("to", "operation", operation)].map(|(list, entry, fields)| {
        let names = fields
            .iter()
            .flat_map(|(name, not, _)| [*name, *not])
            .collect();
        Side {
            list,
            entry,
            fields,
            names,
        }
    })
});

pub(super) fn read(
    reader: &mut Reader<'_>,
    spec: &Node<'_>,
    metadata: &Metadata,
    options: &Options,
) -> Policy {
    let fields = [
        "selector",
        "targetRef",
        "targetRefs",
        "action",
        "provider",
        "rules",
    ];
    let errors = reader.diagnostics.errors();
    reader.fields(spec, "`spec`", &fields);
    let action = reader
        .choice(spec, "action", &ACTIONS)
        .unwrap_or(Action::Allow);
    let nodes = reader.list(spec, "rules");
    let mut provider = None;
    if reader.diagnostics.errors() == errors {
        check_action(reader, spec, action, metadata, !nodes.is_empty());
        provider = read_provider(reader, spec, action, options);
    }

    let context = Context {
        namespace: &metadata.namespace,
        options,
    };
    let rules: Vec<_> = nodes
        .iter()
        .map(|node| rule(reader, node, &context))
        .collect();
    // A rule that lost a condition to an error would draw warnings that are not true of it.
    if reader.diagnostics.errors() == errors {
        lints::check_rules(reader, nodes, &rules, action, options);
    }
    for (node, rule) in nodes
        .iter()
        .zip(&rules)
        .filter(|_| action == Action::Custom)
    {
        let is_authenticated = |attribute: &Attribute| {
            attribute.is_peer_identity()
                || matches!(attribute, Attribute::RequestPrincipal | Attribute::Claim(_))
        };
        if rule
            .conditions()
            .any(|condition| is_authenticated(&condition.attribute))
        {
            reader.error(
                node,
                "a CUSTOM rule cannot test identities or tokens",
                "use ALLOW or DENY",
            );
        }
    }
    Policy {
        namespace: metadata.namespace.clone(),
        name: metadata.name.clone(),
        file: Some(metadata.file.clone()),
        action,
        dry_run: metadata.dry_run == Some(true),
        provider,
        rules,
    }
}

fn check_action(
    reader: &mut Reader<'_>,
    spec: &Node<'_>,
    action: Action,
    metadata: &Metadata,
    has_rules: bool,
) {
    let at = spec.get("action").unwrap_or(spec);
    if matches!(action, Action::Deny | Action::Custom) && !has_rules {
        let help = "add the rule `{}` to match every request";
        reader.error(at, "this action does nothing without rules", help);
    }
    if matches!(action, Action::Audit | Action::Custom) {
        forbid_dry_run(reader, at, metadata);
    }
}

fn read_provider(
    reader: &mut Reader<'_>,
    spec: &Node<'_>,
    action: Action,
    options: &Options,
) -> Option<String> {
    let at = spec.get("action").unwrap_or(spec);
    match (spec.get("provider"), action) {
        (Some(provider), Action::Custom) => {
            let is_sound = reader.fields(provider, "`provider`", &["name"]);
            let name = is_sound.then(|| reader.required(provider, "name"))??;
            check_provider(reader, provider, name, options);
            return Some(name.to_owned());
        }
        (Some(provider), _) => {
            reader.error(
                provider,
                "`provider` belongs only with `action: CUSTOM`",
                "remove it",
            );
        }
        (None, Action::Custom) => {
            reader.error(at, "CUSTOM needs a provider", "add `provider.name`")
        }
        (None, _) => {}
    }
    None
}

fn check_provider(reader: &mut Reader<'_>, at: &Node<'_>, name: &str, options: &Options) {
    match options.providers.as_ref().map(|all| all.find(name)) {
        Some(Err(why)) => reader.warn(
            at,
            format!("{why}, so whatever this CUSTOM policy matches is denied"),
            "declare it in the MeshConfig, or in the proxy's configuration file",
        ),
        Some(Ok(provider)) if provider.wants_body => reader.warn(
            at,
            "its provider is shown no body, so whatever this CUSTOM policy matches is denied if it has one",
            "remove the provider's `includeRequestBodyInCheck`",
        ),
        Some(Ok(provider)) if let Some(item) = provider.invalid_header_name() => reader.warn(
            at,
            format!("its provider lists {}, which matches no header", quoted(item)),
            "give each name an item of its own, with `*` only at its start or its end",
        ),
        _ => {}
    }
}

fn rule(reader: &mut Reader<'_>, node: &Node<'_>, context: &Context<'_>) -> Rule {
    reader.fields(node, "a rule", &["from", "to", "when"]);
    let mut clauses = Vec::new();
    for side in SIDES.iter() {
        let Some((key, _)) = node.entry(side.list) else {
            continue;
        };
        let errors = reader.diagnostics.errors();
        let items = reader.list(node, side.list);
        if !items.is_empty() {
            let entries = items
                .iter()
                .map(|item| entry(reader, item, side, context))
                .collect();
            clauses.push(Clause { entries });
        } else if reader.diagnostics.errors() == errors {
            let message = format!("an empty `{}` puts no limit on the rule", side.list);
            reader.warn(key, message, "add an entry, or remove it");
        }
    }
    for item in reader.list(node, "when") {
        clauses.push(Clause {
            entries: [when(reader, item, context)].into(),
        });
    }
    Rule {
        line: node.position.line,
        clauses: clauses.into(),
    }
}

fn entry(reader: &mut Reader<'_>, item: &Node<'_>, side: &Side, context: &Context<'_>) -> Entry {
    let errors = reader.diagnostics.errors();
    let mut conditions = Vec::new();
    reader.fields(item, &format!("a `{}` entry", side.list), &[side.entry]);
    if let Some(node) = item.get(side.entry) {
        reader.fields(node, &format!("`{}`", side.entry), &side.names);
        for (name, not, attribute) in &side.fields {
            conditions.extend(condition(reader, node, name, attribute, false, context));
            conditions.extend(condition(reader, node, not, attribute, true, context));
        }
    }
    if conditions.is_empty() && reader.diagnostics.errors() == errors {
        let message = format!(
            "this entry needs a `{}` with at least one field",
            side.entry
        );
        reader.error(
            item,
            message,
            format!("fill it in, or remove `{}` to match all", side.list),
        );
    }
    let has = |attribute| {
        conditions
            .iter()
            .any(|condition| condition.attribute == attribute)
    };
    if has(Attribute::ServiceAccount)
        && (has(Attribute::Namespace) || has(Attribute::Text(Text::Principal)))
    {
        let message = "one source cannot have service accounts with namespaces or principals";
        reader.error(
            item,
            message,
            "write each account as `namespace/name`, and drop the other field",
        );
    }
    Entry {
        conditions: conditions.into(),
    }
}

fn when(reader: &mut Reader<'_>, node: &Node<'_>, context: &Context<'_>) -> Entry {
    let errors = reader.diagnostics.errors();
    let mut conditions = Vec::new();
    let is_sound = reader.fields(node, "a condition", &["key", "values", "notValues"]);
    if (is_sound || node.get("key").is_some())
        && let Some(key) = reader.required(node, "key")
    {
        match value::attribute(key) {
            Ok(attribute) => {
                conditions.extend(condition(
                    reader, node, "values", &attribute, false, context,
                ));
                conditions.extend(condition(
                    reader,
                    node,
                    "notValues",
                    &attribute,
                    true,
                    context,
                ));
            }
            Err(problem) => reader.error(
                node.get("key").unwrap_or(node),
                problem.message,
                problem.help,
            ),
        }
    }
    if conditions.is_empty() && reader.diagnostics.errors() == errors {
        reader.error(
            node,
            "a condition needs `values` or `notValues`",
            "add one of them",
        );
    }
    Entry {
        conditions: conditions.into(),
    }
}

fn condition(
    reader: &mut Reader<'_>,
    parent: &Node<'_>,
    field: &str,
    attribute: &Attribute,
    negated: bool,
    context: &Context<'_>,
) -> Option<Condition> {
    let (key, _) = parent.entry(field)?;
    let words = reader.words(parent, field);
    if !negated {
        lints::check_blank(reader, parent, field);
    }
    let mut values = Vec::with_capacity(words.len());
    for (text, node) in &words {
        match value::parse(attribute, text, context) {
            Ok(parsed) => {
                if let Some(lint) = lints::in_value(attribute, text, &parsed[0], context.options) {
                    reader.warn(node, lint.message, lint.help);
                }
                values.extend(parsed);
            }
            Err(problem) => reader.error(node, problem.message, problem.help),
        }
    }
    if *attribute == Attribute::Text(Text::Host) {
        lints::check_hosts(reader, &words);
    }
    (!values.is_empty()).then(|| Condition {
        attribute: attribute.clone(),
        negated,
        values: values.into(),
        line: key.position.line,
    })
}
