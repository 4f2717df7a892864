//! The fields by which a request selects events.

use leat_broker::inspect::{Query, Text};
use leat_filter::cesql::Expression;
use leat_filter::{DataExpression, Filter};
use serde::Deserialize;

use crate::Outcome;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Terms {
    ids: Vec<String>,
    cesql: Option<String>,
    data_filter: Option<String>,
    text: Option<String>,
}

impl Terms {
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
            && self.cesql.is_none()
            && self.data_filter.is_none()
            && self.text.is_none()
    }

    pub fn has_data_filter(&self) -> bool {
        self.data_filter.is_some()
    }

    pub fn query(self) -> Outcome<Query> {
        if self.text.as_deref() == Some("") {
            return Err("the text is empty, so every event would match; leave it out".into());
        }
        let filters =
            [self.cesql.as_deref().map(cesql), self.data_filter.as_deref().map(data_filter)];
        let filters = filters.into_iter().flatten().collect::<Outcome<Vec<_>>>()?;
        Ok(Query {
            ids: self.ids,
            text: self.text.as_deref().map(Text::new).transpose()?,
            filter: (!filters.is_empty()).then(|| Filter::All(filters).into()),
            ..Query::default()
        })
    }
}

pub(crate) fn cesql(source: &str) -> Outcome<Filter> {
    let parsed = Expression::parse(source);
    Ok(Filter::Cesql(parsed.map_err(|why| format!("the filter is not valid CESQL: {why}"))?))
}

pub(crate) fn data_filter(source: &str) -> Outcome<Filter> {
    Ok(Filter::Data(DataExpression::parse(source).map_err(|why| format!("the data filter {why}"))?))
}
