// Sends two events to the URL that it is given, and prints each that it receives on $PORT.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	cloudevents "github.com/cloudevents/sdk-go/v2"
	"github.com/cloudevents/sdk-go/v2/protocol/http"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Getenv("PORT"))
	must(err)
	client, err := cloudevents.NewClientHTTP(cloudevents.WithTarget(os.Args[1]), http.WithListener(listener))
	must(err)
	modes := map[string]context.Context{
		"binary":     cloudevents.WithEncodingBinary(context.Background()),
		"structured": cloudevents.WithEncodingStructured(context.Background()),
	}
	for name, mode := range modes {
		event := cloudevents.NewEvent()
		event.SetID("go-" + name)
		event.SetSource("/sdk")
		event.SetType("t")
		event.SetExtension("region", "eu")
		must(event.SetData(cloudevents.ApplicationJSON, map[string]string{"text": "grüße"}))
		if result := client.Send(mode, event); !cloudevents.IsACK(result) {
			log.Fatal(result)
		}
	}
	must(client.StartReceiver(context.Background(), func(event cloudevents.Event) {
		var data map[string]string
		must(event.DataAs(&data))
		fmt.Println("got", event.ID(), event.Source(), event.Extensions()["region"], data["text"])
	}))
}
