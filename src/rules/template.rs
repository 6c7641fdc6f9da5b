//! Name templates such as `{model} #2`.

use crate::identity::Device;
use crate::text::{closest, printable, quoted};

type Lookup = fn(&Device) -> Option<String>;

const FIELDS: [(&str, Lookup); 6] = [
    ("name", |device| Some(device.true_name())),
    ("isa", |device| Some(device.isa?.to_string())),
    ("model", |device| device.model.clone()),
    ("pci", |device| Some(device.place.address()?.to_string())),
    ("cu", |device| Some(device.compute_units?.to_string())),
    ("index", |device| Some(device.index.to_string())),
];

#[derive(Clone, Debug)]
enum Piece {
    Text(char),
    Field(&'static str, Lookup),
}

#[derive(Clone, Debug)]
pub struct Template(Vec<Piece>);

impl Template {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() || text.len() > 255 {
            return Err("a name takes 1 to 255 characters, such as \"{model}\"".into());
        }
        let (mut pieces, mut chars) = (Vec::new(), text.chars());
        while let Some(c) = chars.next() {
            let rest = chars.as_str();
            match (c, rest.split_once('}')) {
                ('{' | '}', _) if rest.starts_with(c) => {
                    pieces.extend(chars.next().map(Piece::Text))
                }
                ('{', Some((field, after))) => {
                    pieces.push(parse_field(&field.trim().to_lowercase())?);
                    chars = after.chars();
                }
                ('{' | '}', _) => {
                    return Err(format!(
                        "a lone `{c}` in {}; write `{c}{c}` for a brace",
                        quoted(text)
                    ));
                }
                _ => pieces.push(Piece::Text(c)),
            }
        }
        Ok(Self(pieces))
    }

    pub fn needs_models(&self) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Field("model", _)))
    }

    /// The name, or `None` if it needs a fact that is unknown.
    pub fn fill(&self, device: &Device) -> Option<String> {
        let fill = |piece: &Piece| match piece {
            Piece::Text(c) => Some(c.to_string()),
            Piece::Field(_, lookup) => lookup(device),
        };
        self.0.iter().map(fill).collect::<Option<String>>().map(|name| printable(&name))
    }
}

fn parse_field(field: &str) -> Result<Piece, String> {
    let names = FIELDS.map(|(name, _)| name);
    let found = FIELDS.iter().find(|(name, _)| *name == field);
    found.map(|&(name, lookup)| Piece::Field(name, lookup)).ok_or_else(|| {
        let hint = closest(field, names).map_or_else(
            || format!("there are {{{}}}", names.join("} {")),
            |name| format!("did you mean `{{{name}}}`?"),
        );
        format!("unknown field {} in a name; {hint}", quoted(field))
    })
}
