use super::*;

#[tokio::test]
async fn an_event_type_is_made_for_each_type_and_source_up_to_a_limit() {
    let mut server = Server::start(&broker("")).await;
    server.post([1], "before").await;
    let features = "{apiVersion: v1, kind: ConfigMap, metadata: {name: config-features, namespace: knative-eventing}, data: {eventtype-auto-create: enabled}}";
    assert_eq!(server.apply(features).await.stderr, "");
    server.condition("broker/default", "EventTypesComplete", "True").await;
    let made = async |server: &Server, count: usize| {
        until("EventTypes", async || {
            server.get("eventtypes").await["items"]
                .as_array()
                .filter(|all| all.len() == count)
                .cloned()
        })
        .await
    };
    server.post([1, 2], "order").await;
    let only = made(&server, 1).await.remove(0);
    assert_eq!(["type", "source"].map(|field| &only["spec"][field]), ["order", "/test"]);
    server.crash_and_restart().await;
    server.post([3], "order").await;
    for number in 0..150 {
        server.post([1], &format!("order{number}")).await;
    }
    server.diagnosed("limit of 100 EventTypes").await;
    made(&server, 100).await;
    server.leat("delete broker default").await.ok();
    made(&server, 0).await;
}
