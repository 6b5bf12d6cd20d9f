//! Reading inputs from the API server.

use futures::{StreamExt, TryStreamExt, stream};
use installer_api::client::{Api, ApiError, CONCURRENCY, until_answered};
use installer_api::manifest::{Content, Input};
use installer_api::protocol::Report;

use crate::Result;

/// Inputs, each with its content. `None` is one that does not exist.
pub type Fetched = Vec<(Input, Option<Content>)>;

/// Reads each input under the name that `stored_as` gives it, a few at a time.
pub async fn each(
    api: &Api,
    namespace: &str,
    inputs: &[Input],
    stored_as: impl Fn(&str) -> String,
) -> Result<Fetched> {
    let mut reads = Vec::new();
    for input in inputs {
        let name = stored_as(&input.name);
        reads.push(async move {
            let name = &name;
            let content = until_answered(api, |api| async move {
                api.get_content(namespace, input.kind, name).await
            })
            .await?;
            Ok::<_, ApiError>((input.clone(), content))
        });
    }
    Ok(stream::iter(reads)
        .buffered(CONCURRENCY)
        .try_collect()
        .await?)
}

/// The same, where only an optional input may be absent.
pub async fn all(
    api: &Api,
    namespace: &str,
    inputs: &[Input],
    stored_as: impl Fn(&str) -> String,
) -> Result<Fetched> {
    let fetched = each(api, namespace, inputs, &stored_as).await?;
    if let Some(input) = missing(&fetched).next() {
        let object = input.kind.describe(&stored_as(&input.name));
        return Err(Report::installer_failed(format!(
            "{object} does not exist in {namespace}; create it, or list it as optional"
        )));
    }
    Ok(fetched)
}

/// The required inputs that do not exist.
pub fn missing(fetched: &Fetched) -> impl Iterator<Item = &Input> {
    fetched
        .iter()
        .filter(|(input, content)| content.is_none() && !input.optional)
        .map(|(input, _)| input)
}

/// What the object behind `input` holds.
pub fn content_of<'a>(fetched: &'a Fetched, input: &Input) -> Option<&'a Content> {
    fetched
        .iter()
        .find(|(other, _)| other.is_same_object(input))?
        .1
        .as_ref()
}
