//! Reading inputs from the API server.

use futures::{Stream, StreamExt, TryStreamExt, stream};
use installer_api::client::{Api, CONCURRENCY, until_answered};
use installer_api::manifest::{Content, Input};
use installer_api::protocol::Report;

use crate::Result;

/// Inputs, each with its content. `None` is one that does not exist.
pub type Fetched = Vec<(Input, Option<Content>)>;

/// Reads each input under the name that `stored_as` gives it, a few at a time, and yields them in order.
fn read<'a>(
    api: &'a Api,
    namespace: &'a str,
    inputs: &[Input],
    stored_as: impl Fn(&Input) -> String,
) -> impl Stream<Item = Result<(Input, String, Option<Content>)>> + 'a {
    let mut reads = Vec::new();
    for input in inputs.iter().cloned() {
        let name = stored_as(&input);
        reads.push(async move {
            let (kind, object) = (input.kind, &name);
            let content = until_answered(api, |api| async move {
                api.get_content(namespace, kind, object).await
            })
            .await?;
            Ok((input, name, content))
        });
    }
    stream::iter(reads).buffered(CONCURRENCY)
}

/// Reads each input under its own name. Any of them may be absent.
pub async fn each(api: &Api, namespace: &str, inputs: &[Input]) -> Result<Fetched> {
    read(api, namespace, inputs, |input| input.name.clone())
        .map_ok(|(input, _, content)| (input, content))
        .try_collect()
        .await
}

/// Gives each input to `take` as it arrives, so that only a few are in memory. Only an optional one may be absent.
pub async fn for_each(
    api: &Api,
    namespace: &str,
    inputs: &[Input],
    stored_as: impl Fn(&Input) -> String,
    mut take: impl FnMut(Input, Option<Content>) -> Result<()>,
) -> Result<()> {
    let mut replies = std::pin::pin!(read(api, namespace, inputs, stored_as));
    while let Some((input, name, content)) = replies.try_next().await? {
        if content.is_none() && !input.optional {
            return Err(Report::installer_failed(format!(
                "{} does not exist in {namespace}; create it, or list it as optional",
                input.kind.describe(&name)
            )));
        }
        take(input, content)?;
    }
    Ok(())
}

/// The same, for inputs that are needed together.
pub async fn all(
    api: &Api,
    namespace: &str,
    inputs: &[Input],
    stored_as: impl Fn(&Input) -> String,
) -> Result<Fetched> {
    let mut fetched = Vec::new();
    for_each(api, namespace, inputs, stored_as, |input, content| {
        fetched.push((input, content));
        Ok(())
    })
    .await?;
    Ok(fetched)
}

/// The required inputs that do not exist.
pub fn missing(fetched: &Fetched) -> impl Iterator<Item = &Input> {
    fetched
        .iter()
        .filter(|(input, content)| content.is_none() && !input.optional)
        .map(|(input, _)| input)
}
