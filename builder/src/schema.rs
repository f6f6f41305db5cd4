//! JSON Schemas of the files that users write, for their editors. `kiln check` knows more than they do.

use clap::ValueEnum;
use schemars::{Schema, generate::SchemaSettings, json_schema, transform::RecursiveTransform};
use serde_json::json;

use crate::{
    cluster::Cluster,
    profile::schema::{LayerFile, ProfileFile},
};

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    Profile,
    Layer,
    Cluster,
}

impl Kind {
    /// Where `kiln new` puts it.
    pub fn path(self) -> String {
        format!("./.schemas/{}.json", self.to_possible_value().expect("no kind is hidden").get_name())
    }

    pub fn schema(self) -> Schema {
        // The draft that editors' TOML plugins know.
        let settings = SchemaSettings::draft07();
        match self {
            Self::Profile => settings.into_generator().into_root_schema_for::<ProfileFile>(),
            Self::Layer => settings.into_generator().into_root_schema_for::<LayerFile>(),
            Self::Cluster => {
                let generator = settings.with_transform(RecursiveTransform(as_typed)).into_generator();
                let mut schema = generator.into_root_schema_for::<Cluster>().to_value();
                schema["properties"]["defaults"] = schema["properties"]["group"]["additionalProperties"].clone();
                schema["required"] = json!(["name", "node"]);
                schema.try_into().expect("it is still an object")
            }
        }
    }
}

/// The types are those of the normal form. A file may leave any key out, and give one value for a list of one.
fn as_typed(schema: &mut Schema) {
    schema.remove("required");
    if schema.get("properties").is_some() {
        schema.insert("additionalProperties".into(), false.into());
    }
    // The last line's own lists have no `type`, and so are not met again.
    if let (Some(item), Some(_)) = (schema.get("items").cloned(), schema.get("type")) {
        *schema = json_schema!({ "if": { "type": "array" }, "then": { "items": item }, "else": item });
    }
}
