use std::io::{self, Write};

use anyhow::{bail, ensure};
use leat_event::Printable;
use leat_resources::kinds::EVENT;
use leat_resources::{Kind, Object};
use serde_json::{Value, json};
use tabwriter::TabWriter;

use super::{Client, ConnectOptions, Lines, Selection, full_name};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// The form of the output [default: a table]
    #[arg(short, long, value_enum)]
    output: Option<Output>,
    /// After listing one kind, keep printing its changes
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    connect: ConnectOptions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Output {
    Json,
    Yaml,
    Wide,
    Name,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (client, targets) = (options.connect.connect().await?, options.selection.targets()?);
    if options.watch {
        return watch(&options, &client).await;
    }
    let objects = options.selection.fetch(&client).await?;
    let text = match options.output {
        Some(format @ (Output::Json | Output::Yaml)) => match (&targets[..], &objects[..]) {
            ([(_, Some(_)), ..], [only]) => document(format, &only.to_json())?,
            _ => document(format, &json!({"apiVersion": "v1", "kind": "List", "items": objects}))?,
        },
        Some(Output::Name) => {
            objects.iter().map(|object| full_name(&object.key()) + "\n").collect()
        }
        None | Some(Output::Wide) => {
            if objects.is_empty() {
                options.selection.report_nothing(&client);
            }
            let qualified = targets.iter().any(|(kind, _)| *kind != targets[0].0);
            let table = |same: &[Object]| {
                let rows =
                    same.iter().map(|object| options.row(object.kind, Some(object), qualified));
                align(
                    &[options.row(same[0].kind, None, false)]
                        .into_iter()
                        .chain(rows)
                        .collect::<String>(),
                )
            };
            objects
                .chunk_by(|a, b| a.kind == b.kind)
                .map(table)
                .collect::<io::Result<Vec<_>>>()?
                .join("\n")
        }
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

async fn watch(options: &Options, client: &Client) -> anyhow::Result<()> {
    let [target] = options.selection.targets()?[..] else {
        bail!("--watch follows one kind or one resource")
    };
    let request = options.selection.request(client, target);
    let request = request.query(&[("watch", "true"), ("timeoutSeconds", &u32::MAX.to_string())]);
    let (mut lines, mut rows) =
        (Lines::of(client, request).await?, vec![options.row(target.0, None, false)]);
    while let Some(line) = lines.next().await? {
        let mut event: Value = serde_json::from_str(&line)?;
        ensure!(event["type"] != "ERROR", "the watch fell behind; start it again");
        let object: Object = serde_json::from_value(event["object"].take())?;
        let text = match options.output {
            Some(Output::Json) => document(Output::Json, &object.to_json())?,
            Some(Output::Yaml) => {
                format!("---\n{}", document(Output::Yaml, &object.to_json())?)
            }
            Some(Output::Name) => full_name(&object.key()) + "\n",
            // Each row is aligned with the heading and the first row.
            None | Some(Output::Wide) => {
                rows.truncate(2);
                rows.push(options.row(object.kind, Some(&object), false));
                let printed = if rows.len() > 2 { 2 } else { 0 };
                align(&rows.concat())?.split_inclusive('\n').skip(printed).collect()
            }
        };
        io::stdout().write_all(text.as_bytes())?;
    }
    bail!("the server has stopped")
}

impl Options {
    /// The cells of a resource, or the headings, with tabs between them.
    fn row(&self, kind: &Kind, object: Option<&Object>, qualified: bool) -> String {
        let mut cells = Vec::new();
        if self.selection.all_namespaces && kind.namespaced {
            cells.push(
                object.map_or("NAMESPACE".into(), |object| object.metadata.namespace.clone()),
            );
        }
        let name = |object: &Object| {
            if qualified { full_name(&object.key()) } else { object.metadata.name.clone() }
        };
        cells.extend((kind != &EVENT).then(|| object.map_or("NAME".into(), name)));
        let columns =
            kind.columns.iter().filter(|column| !column.wide || self.output == Some(Output::Wide));
        cells.extend(columns.map(|column| object.map_or(column.name.to_uppercase(), column.cell)));
        cells.iter().map(|cell| Printable(cell).to_string()).collect::<Vec<_>>().join("\t") + "\n"
    }
}

fn document(format: Output, value: &Value) -> anyhow::Result<String> {
    Ok(if format == Output::Yaml {
        serde_saphyr::to_string(value)?
    } else {
        format!("{value:#}\n")
    })
}

/// Lines up cells that tabs separate.
pub(crate) fn align(text: &str) -> io::Result<String> {
    let mut writer = TabWriter::new(Vec::new()).padding(3);
    writer.write_all(text.as_bytes())?;
    let aligned = writer.into_inner().map_err(io::Error::other)?;
    Ok(String::from_utf8_lossy(&aligned)
        .lines()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect())
}
