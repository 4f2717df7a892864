use schemars::JsonSchema;
use serde::Deserialize;

const SUFFIXES: [(&str, f64); 9] = [
    ("Ki", 1024.0),
    ("Mi", 1_048_576.0),
    ("Gi", 1_073_741_824.0),
    ("Ti", 1_099_511_627_776.0),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
];

/// Such as 250m or 128Mi.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct Quantity(pub(crate) String);

impl Quantity {
    /// Returns the quantity as a number. It is `None` only for a value that admission refuses.
    pub fn get(&self) -> Option<f64> {
        let text = self.0.trim();
        let scaled = SUFFIXES
            .iter()
            .find_map(|(suffix, factor)| Some((text.strip_suffix(suffix)?, *factor)));
        let (digits, factor) = scaled.unwrap_or((text, 1.0));
        digits
            .parse::<f64>()
            .ok()
            .map(|number| number * factor)
            .filter(|size| (0.0..1e18).contains(size))
    }
}
