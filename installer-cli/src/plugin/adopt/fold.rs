//! Making one template of the nodes' pods. Only what differs between them becomes a variable.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use installer_api::manifest::{Values, items, substitute};
use installer_api::resource::{FromNode, NodeField, Variable};
use serde_json::{Map, Value};

use super::nodes::Nodes;

pub struct Folded {
    pub pod: Value,
    pub variables: Vec<Variable>,
}

/// `pods` has one pod for each of `names`. `existing` has the name and the nodes' values of each variable that
/// the set has already. Those are used where they fit, and the result lists only the new ones.
///
/// The error lists the fields that differ in a way that no variable can express.
pub fn fold(
    pods: &[Value],
    names: &[&str],
    nodes: &Nodes,
    existing: Vec<(String, Vec<String>)>,
    old_template: &Value,
) -> Result<Folded, Vec<String>> {
    let first_new = existing.len();
    let mut folder = Folder {
        names,
        nodes,
        taken: BTreeSet::new(),
        variables: existing,
        inexpressible: Vec::new(),
    };
    for pod in pods {
        let text = pod.to_string();
        let references = text
            .split("$(")
            .skip(1)
            .filter_map(|rest| rest.split_once(')'));
        folder.taken.extend(references.map(|(name, _)| name.into()));
    }
    let mut pod = folder.value(&Vec::from_iter(pods), "", "");
    if !folder.inexpressible.is_empty() {
        return Err(folder.inexpressible);
    }
    folder.keep_references(&mut pod, old_template);
    let variables = folder
        .variables
        .iter()
        .skip(first_new)
        .map(|(name, values)| folder.definition(name, values))
        .collect();
    Ok(Folded { pod, variables })
}

/// Every slice here has one item for each node, in the order of `names`.
struct Folder<'a> {
    names: &'a [&'a str],
    nodes: &'a Nodes,
    taken: BTreeSet<String>,
    variables: Vec<(String, Vec<String>)>,
    inexpressible: Vec<String>,
}

fn all_equal<T: PartialEq>(items: &[T]) -> bool {
    items.windows(2).all(|pair| pair[0] == pair[1])
}

impl<'a> Folder<'a> {
    /// `subject` is what a variable made here would be named after.
    fn value(&mut self, values: &[&Value], path: &str, subject: &str) -> Value {
        if all_equal(values) {
            return values.first().copied().cloned().unwrap_or_default();
        }
        if let Some(texts) = Option::<Vec<_>>::from_iter(values.iter().map(|value| value.as_str()))
        {
            return self.text(&texts, subject).into();
        }
        if let Some(maps) =
            Option::<Vec<_>>::from_iter(values.iter().map(|value| value.as_object()))
        {
            return self.map(&maps, path, subject).into();
        }
        if let Some(lists) =
            Option::<Vec<_>>::from_iter(values.iter().map(|value| value.as_array()))
            && let Some(list) = self.list(&lists, path, subject)
        {
            return list.into();
        }
        self.inexpressible.push(path.trim_start_matches('.').into());
        Value::Null
    }

    fn map(
        &mut self,
        maps: &[&Map<String, Value>],
        path: &str,
        subject: &str,
    ) -> Map<String, Value> {
        // An entry of `env` or `volumes` has a name that says more than its fields' names do.
        let own_name = maps.first().and_then(|map| map.get("name")?.as_str());
        let mut folded = Map::new();
        for key in maps.iter().flat_map(|map| map.keys()) {
            if folded.contains_key(key) {
                continue;
            }
            let subject = match key.as_str() {
                "value" | "hostPath" | "path" => own_name.unwrap_or(subject),
                other => other.rsplit('/').next().unwrap_or(other),
            };
            let fields: Vec<&Value> = maps
                .iter()
                .map(|map| map.get(key).unwrap_or(&Value::Null))
                .collect();
            folded.insert(
                key.clone(),
                self.value(&fields, &format!("{path}.{key}"), subject),
            );
        }
        folded
    }

    fn list(&mut self, lists: &[&Vec<Value>], path: &str, subject: &str) -> Option<Vec<Value>> {
        let words: Option<Vec<Vec<&str>>> = lists
            .iter()
            .map(|list| list.iter().map(Value::as_str).collect())
            .collect();
        let has_same_flags = |words: &Vec<Vec<&str>>| {
            let flags = words
                .iter()
                .map(|list| Vec::from_iter(list.iter().map(|word| flag_of(word))));
            all_equal(&Vec::from_iter(flags))
        };
        if let Some(words) = words.filter(|words| !has_same_flags(words)) {
            let mut folded = Vec::new();
            for column in align(&words) {
                folded.push(self.optional_word(&column, subject)?.into());
            }
            return Some(folded);
        }

        if !all_equal(&Vec::from_iter(lists.iter().map(|list| list.len()))) {
            return None;
        }
        let item = |index| {
            let items: Vec<&Value> = lists.iter().filter_map(|list| list.get(index)).collect();
            self.value(&items, &format!("{path}[{index}]"), subject)
        };
        Some((0..lists.first()?.len()).map(item).collect())
    }

    /// A word that some nodes lack is a variable that is empty there, which drops it.
    fn optional_word(&mut self, words: &[Option<&str>], subject: &str) -> Option<String> {
        if let Some(words) = Option::<Vec<_>>::from_iter(words.iter().copied()) {
            return Some(self.text(&words, subject));
        }
        if words.contains(&Some("")) {
            return None;
        }
        let subject = words
            .iter()
            .flatten()
            .find_map(|word| flag_of(word))
            .unwrap_or(subject);
        Some(self.variable(
            &Vec::from_iter(words.iter().map(|word| word.unwrap_or_default())),
            subject,
        ))
    }

    /// Tries the most readable templates first. The whole text as one variable always works.
    fn text(&mut self, texts: &[&str], subject: &str) -> String {
        let [first, ..] = texts else {
            return String::new();
        };
        if all_equal(texts) {
            return (*first).into();
        }
        let subject = flag_of(first).unwrap_or(subject);
        for attempt in [Self::around_addresses, Self::word_by_word, Self::after_flag] {
            let variables_before = self.variables.len();
            if let Some(template) = attempt(self, texts, subject)
                && self.gives_back(&template, texts)
            {
                return template;
            }
            self.variables.truncate(variables_before);
        }
        self.variable(texts, subject)
    }

    /// An IPv6 address is several words.
    fn around_addresses(&mut self, texts: &[&str], subject: &str) -> Option<String> {
        let addresses = self
            .addresses(NodeField::InternalIP)
            .filter(|addresses| addresses.iter().all(|address| address.contains(':')))?;
        let parts: Vec<Vec<&str>> = texts
            .iter()
            .zip(&addresses)
            .map(|(text, address)| text.split(address).collect())
            .collect();
        let shared = parts.first().filter(|_| all_equal(&parts))?;
        Some(shared.join(&self.variable(&addresses, subject)))
    }

    fn word_by_word(&mut self, texts: &[&str], subject: &str) -> Option<String> {
        let is_separator = |c: char| !c.is_alphanumeric() && !matches!(c, '.' | '-' | '_');
        let separators: Vec<Vec<&str>> = texts
            .iter()
            .map(|text| text.matches(is_separator).collect())
            .collect();
        let separators = separators.first().filter(|_| all_equal(&separators))?;
        let mut words: Vec<_> = texts.iter().map(|text| text.split(is_separator)).collect();
        let mut template = String::new();
        for separator in separators.iter().chain([&""]) {
            let column: Vec<&str> = words.iter_mut().filter_map(Iterator::next).collect();
            if all_equal(&column) {
                template += column.first()?;
            } else {
                template += &self.variable(&column, subject);
            }
            template += separator;
        }
        Some(template)
    }

    fn after_flag(&mut self, texts: &[&str], subject: &str) -> Option<String> {
        let flag = format!("{}=", flag_of(texts.first()?)?);
        let values: Option<Vec<&str>> = texts.iter().map(|text| text.strip_prefix(&flag)).collect();
        Some(format!("{flag}{}", self.variable(&values?, subject)))
    }

    /// Puts back each text of the `old` template whose variables happen to give every node the same.
    fn keep_references(&self, new: &mut Value, old: &Value) {
        match (new, old) {
            (Value::String(new), Value::String(old))
                if self.gives_back(old, &vec![new.as_str(); self.names.len()]) =>
            {
                new.clone_from(old);
            }
            (Value::Object(fields), _) => {
                for (key, field) in fields {
                    self.keep_references(field, &old[key]);
                }
            }
            (Value::Array(list), _) => {
                for item in list {
                    for old_item in items(old) {
                        if old_item["name"] == item["name"] {
                            self.keep_references(item, old_item);
                        }
                    }
                }
            }
            _ => {}
        }
    }

    /// Text around a variable can make an escape of it, or a path that a value may not climb out of.
    fn gives_back(&self, template: &str, texts: &[&str]) -> bool {
        texts.iter().enumerate().all(|(index, text)| {
            let values: Values = self
                .variables
                .iter()
                .filter_map(|(name, values)| Some((name.clone(), values.get(index)?.clone())))
                .collect();
            substitute(template, &values) == *text
                && text.matches("..").count() == template.matches("..").count()
        })
    }

    /// A reference to the variable that has these values, which is made if there is none.
    fn variable(&mut self, values: &[&str], subject: &str) -> String {
        if let Some((name, _)) = self.variables.iter().find(|(_, known)| known == values) {
            return format!("$({name})");
        }
        let stem = match self.node_field(values) {
            Some(NodeField::Name) => "NODE_NAME".into(),
            Some(NodeField::InternalIP) => "NODE_IP".into(),
            _ if values.iter().all(|value| value.parse::<IpAddr>().is_ok()) => "ADDRESS".into(),
            _ => variable_name(subject),
        };
        let is_taken = |name: &String| {
            self.taken.contains(name) || self.variables.iter().any(|(known, _)| known == name)
        };
        let (mut name, mut count) = (stem.clone(), 1);
        while is_taken(&name) {
            count += 1;
            name = format!("{stem}_{count}");
        }
        let reference = format!("$({name})");
        self.variables
            .push((name, values.iter().map(ToString::to_string).collect()));
        reference
    }

    fn addresses(&self, field: NodeField) -> Option<Vec<&'a str>> {
        let address = |name: &&str| Some(self.nodes.get(*name)?.addresses.get(&field)?.as_str());
        self.names.iter().map(address).collect()
    }

    /// The field of the Node objects that has these values.
    fn node_field(&self, values: &[&str]) -> Option<NodeField> {
        if values == self.names {
            return Some(NodeField::Name);
        }
        let fields = [
            NodeField::InternalIP,
            NodeField::ExternalIP,
            NodeField::Hostname,
        ];
        fields
            .into_iter()
            .find(|field| self.addresses(*field).as_deref() == Some(values))
    }

    /// A node that joins later can get a value only from its Node object, or from what most nodes have.
    fn definition(&self, name: &str, values: &[String]) -> Variable {
        let mut variable = Variable {
            name: name.into(),
            ..Variable::default()
        };
        if let Some(field) = self.node_field(&Vec::from_iter(values.iter().map(String::as_str))) {
            variable.from_node = Some(FromNode::Field(field));
            return variable;
        }
        let mut counts = BTreeMap::<&String, usize>::new();
        for value in values {
            *counts.entry(value).or_default() += 1;
        }
        variable.default = counts
            .into_iter()
            .find(|(_, count)| count * 2 > values.len())
            .map(|(value, _)| value.clone());
        for (node, value) in self.names.iter().zip(values) {
            if Some(value) != variable.default.as_ref() {
                variable.by_node.insert((*node).into(), value.clone());
            }
        }
        variable
    }
}

/// `--name` of `--name=value`.
fn flag_of(word: &str) -> Option<&str> {
    word.split('=').next().filter(|flag| flag.starts_with('-'))
}

fn variable_name(subject: &str) -> String {
    let words = subject
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let mut name = Vec::from_iter(words).join("_").to_uppercase();
    name.truncate(50);
    if !name.starts_with(|first: char| first.is_ascii_alphabetic()) {
        name.insert_str(0, "VALUE");
    }
    name
}

/// Puts the nodes' words in columns, so that the same flag is in the same column and no node's order changes.
fn align<'w>(lists: &[Vec<&'w str>]) -> Vec<Vec<Option<&'w str>>> {
    let mut columns: Vec<(&str, Vec<Option<&str>>)> = Vec::new();
    for (node, list) in lists.iter().enumerate() {
        let mut next = 0;
        for word in list {
            let key = flag_of(word).unwrap_or(word);
            match columns
                .iter()
                .skip(next)
                .position(|(other, _)| *other == key)
            {
                Some(offset) => next += offset,
                None => columns.insert(next, (key, vec![None; lists.len()])),
            }
            columns[next].1[node] = Some(word);
            next += 1;
        }
    }
    columns.into_iter().map(|(_, words)| words).collect()
}
