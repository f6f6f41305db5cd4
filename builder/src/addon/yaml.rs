//! Users' YAML, read as kubectl and helm read it.

use anyhow::{Context, Result, anyhow, ensure};
use kiln_plumbing::yaml::quote_hashes;
use kiln_spec::{
    addon::{Object, ObjectId},
    text::Secret,
};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::template::{Templates, source_line};
use crate::document::{Document, SPECIAL_SPACES};

pub fn is_template(name: &str) -> bool {
    name.to_lowercase().rsplit('.').next() == Some("tera")
}

/// Visits the documents that are not empty. Any error gets its `FILE:LINE`.
pub fn read(file: &Document, templates: &Templates, mut visit: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let rendered = is_template(&file.name).then(|| templates.yaml(file)).transpose()?;
    let place = |line: u64| {
        let line = usize::try_from(line).unwrap_or_default();
        format!("{}:{}", file.name, rendered.as_ref().map_or(line, |output| source_line(&file.text, output, line)))
    };
    let budget =
        serde_saphyr::budget! { max_depth: 128, max_documents: 10_000, max_nodes: 1_000_000, max_events: 2_000_000 };
    let options = serde_saphyr::options! { budget: budget, legacy_octal_numbers: true, with_snippet: false };
    let text = quote_hashes(rendered.as_ref().unwrap_or(&file.text));
    let parsed: Vec<Spanned<Value>> = serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| {
        let (message, has_tags) = (error.to_string(), rendered.is_none() && file.text.contains("{{"));
        let hint = if has_tags { "\nhint: only a file that ends in `.tera` is a template" } else { "" };
        let hint = format!("{hint}{}", special_space(file));
        let gist = message.split(" at line ").next().unwrap_or_default();
        anyhow!("{}: {gist}{hint}", error.location().map_or(file.name.clone(), |at| place(at.line())))
    })?;
    for Spanned { value, referenced, .. } in parsed.into_iter().filter(|document| !document.value.is_null()) {
        // YAML takes such an indentation for a part of the key.
        ensure!(!has_spaced_key(&value), "{}: a key starts with a space{}", file.name, special_space(file));
        visit(if rendered.is_some() { templates.fill(value) } else { value })
            .with_context(|| place(referenced.line()))?;
    }
    Ok(())
}

/// A `hint:` line if the file has one, as text from a web page does.
fn special_space(file: &Document) -> String {
    let hint = |at| format!("\nhint: {} has a special space: type it anew", file.place(at));
    file.text.find(SPECIAL_SPACES).map_or_default(hint)
}

fn has_spaced_key(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_spaced_key),
        Value::Object(table) => {
            table.iter().any(|(key, value)| key.starts_with(SPECIAL_SPACES) || has_spaced_key(value))
        }
        _ => false,
    }
}

/// The items of a `List`, or the document itself.
pub fn unlisted(mut document: Value) -> Vec<Value> {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match document.get_mut("items").and_then(Value::as_array_mut) {
        Some(items) if is_list => std::mem::take(items),
        _ => vec![document],
    }
}

/// `namespace` is that of an object that names none.
pub fn object(document: &Value, namespace: &str) -> Result<Object> {
    let text = |pointer: &str| {
        let key = pointer[1..].replace('/', ".");
        let found = document.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
        let text = found.with_context(|| format!("this object has no `{key}`, or it is not text"))?;
        ensure!(!text.contains(char::is_control), "the `{key}` {text:?} is more than one line");
        Ok(text.to_owned())
    };
    let (api_version, kind) = (text("/apiVersion")?, text("/kind")?);
    let is_version = api_version.split('/').count() <= 2
        && api_version.chars().all(|c| c.is_ascii_alphanumeric() || "-./".contains(c));
    ensure!(is_version, "`{api_version}` is not an `apiVersion`");
    ensure!(
        kind != "Kustomization" || !api_version.starts_with("kustomize."),
        "Kiln does not run kustomize\nhint: give it what `kubectl kustomize` prints"
    );
    let names_none = document["metadata"]["namespace"].is_null() || document["metadata"]["namespace"] == "";
    let namespace = if names_none { namespace.to_owned() } else { text("/metadata/namespace")? };
    Ok(Object {
        id: ObjectId { api_version, kind, namespace, name: text("/metadata/name")? },
        json: Secret(document.to_string()),
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn read(name: &str, text: &str, params: &Value) -> Result<Vec<Value>> {
        let (templates, mut documents) = (Templates::new(&json!({ "params": params }), None)?, Vec::new());
        super::read(&Document::from_bytes(name, text.as_bytes())?, &templates, |document| {
            documents.push(document);
            Ok(())
        })?;
        Ok(documents)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_text_stays_one_value_wherever_it_stands(text in r#"(["':#\n\r\t {}\[\],&*!|>%@`$\\-]|---|true|1|\u{e000}|\u{e001}|\u{85}|\PC){0,12}"#) {
            let template = "a: {{ params.t }}\nb: 'x{{ params.t }}'\nc: \"{{ params.t }}\"\nd: [{{ params.t }}]\ne: |\n  {{ params.t }}\n\
                            k{{ params.t }}: {{ params.list }}\nj: {{ params.list | json }}\n";
            let list = json!([text, { "n": 1 }]);
            let expected = json!({
                "a": text, "b": format!("x{text}"), "c": text, "d": [text], "e": format!("{text}\n"),
                format!("k{text}"): list, "j": list.to_string(),
            });
            prop_assert_eq!(read("a.yaml.tera", template, &json!({ "t": text, "list": list })).unwrap(), [expected]);
        }
    }

    #[test]
    fn plain_yaml_keeps_its_braces_and_means_what_it_does_to_kubectl() {
        let read = read(
            "a.yaml",
            "\u{feff}---\r\n---\r\nsay: '{{ $labels.job }}'\r\nmode: 0644\r\nflag: no\r\nquoted: 'no'\r\nv: 1.2.3\r\nc: 553e4567",
            &json!({}),
        );
        let expected = json!({ "say": "{{ $labels.job }}", "mode": 420, "flag": false, "quoted": "no", "v": "1.2.3", "c": "553e4567" });
        assert_eq!(read.unwrap(), [expected]);
    }

    #[test]
    fn a_fault_has_the_line_that_it_has_in_the_template() {
        let error = |text| read("a.tera", text, &json!({ "t": "x" })).unwrap_err().to_string();
        assert!(error("{% if false %}\na: 1\n{% endif %}\nb: 1\nc: {{ params.t }}: d\n").starts_with("a.tera:5: "));
        assert!(error("a: 1\nb: {{ params.u }}\n").starts_with("a.tera:2:"));
        assert!(error("a: 1\n\nb: {{ params.t\n").starts_with("a.tera:3:"));
    }

    #[test]
    fn a_special_space_from_a_web_page_is_named_and_never_becomes_part_of_a_key() {
        for text in ["image:\n\u{a0}\u{a0}tag: a\n", "a: 1\nb:\u{a0}2\nc: 3\n"] {
            let error = read("a.yaml", text, &json!({})).unwrap_err().to_string();
            assert!(error.contains("hint: a.yaml:2:") && error.contains("special space"), "{error}");
        }
        assert_eq!(read("a.yaml", "a: 5\u{a0}km", &json!({})).unwrap(), [json!({ "a": "5\u{a0}km" })]);
    }

    #[test]
    fn an_alias_bomb_and_deep_nesting_are_refused() {
        let levels = (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
        for text in [format!("a0: &a0 [x]\n{}", levels.collect::<String>()), "[".repeat(100_000)] {
            assert!(read("a.yaml", &text, &json!({})).unwrap_err().to_string().starts_with("a.yaml"));
        }
    }
}
