//! YAML as Kubernetes' tools write it.

use anyhow::Result;
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

pub fn parse(text: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(&quote_hashes(text))?)
}

/// Quotes words such as the commit `553e4567`. Go's YAML takes a number that is too large for text, and ours refuses it.
pub fn quote_hashes(text: &str) -> String {
    let overflows = |word: &str| word.contains(['e', 'E']) && word.parse().is_ok_and(f64::is_infinite);
    let (mut quoted, mut copied) = (String::new(), 0);
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        if let Event::Scalar { value, style: ScalarStyle::Plain { .. }, tag: None, .. } = event
            && overflows(&value)
            && let Some(place) = span.byte_range()
        {
            quoted.extend([&text[copied..place.start], "'", &value, "'"]);
            copied = place.end;
        }
    }
    quoted + &text[copied..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_hash_that_looks_like_a_huge_number_stays_text() {
        let text = "\u{feff}é: 553e4567 # 1e999\r\nb: [&x 1E999 , *x, 1e3, 'c 1e999']\n2e999: |\n  3e999\nlast: 4e999";
        let list = json!(["1E999", "1E999", 1000.0, "c 1e999"]);
        assert_eq!(parse(text).unwrap(), json!({ "é": "553e4567", "b": list, "2e999": "3e999\n", "last": "4e999" }));
    }
}
