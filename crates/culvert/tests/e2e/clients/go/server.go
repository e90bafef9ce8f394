package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
)

// How each request with an `id` ended, as the server saw it.
var endings sync.Map

func ending(r *http.Request) chan string {
	channel, _ := endings.LoadOrStore(r.URL.Query().Get("id"), make(chan string, 1))
	return channel.(chan string)
}

func number(r *http.Request, name string) int {
	value, _ := strconv.Atoi(r.URL.Query().Get(name))
	return value
}

func flush(w http.ResponseWriter) {
	w.(http.Flusher).Flush()
}

// Answers that Go's server would not write by itself.
var rawResponses = map[string]string{
	"until-close": "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nbody",
	"folded":      "HTTP/1.1 200 OK\r\nX-Long: one\r\n two\r\nContent-Length: 4\r\nConnection: close\r\n\r\nbody",
	"identity":    "HTTP/1.1 200 OK\r\nTransfer-Encoding: identity\r\nConnection: close\r\n\r\nbody",
	"extensions":  "HTTP/1.1 200 Fine\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n4;a=b\r\nbody\r\n0\r\n\r\n",
}

var handlers = map[string]http.HandlerFunc{
	// Tells the client all that the server saw.
	"/echo": func(w http.ResponseWriter, r *http.Request) {
		body := digest(r.Body)
		for _, added := range []string{"X-Request-Id", "X-Forwarded-Proto", "X-Forwarded-Client-Cert"} {
			r.Header.Del(added)
		}
		seen := []any{r.Proto, r.Method, strconv.QuoteToASCII(r.RequestURI), r.Host, r.Header, r.ContentLength, body, r.Trailer}
		_ = json.NewEncoder(w).Encode(seen)
	},
	"/peer": func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.RemoteAddr)
	},
	"/status": func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(number(r, "code"))
	},
	"/bytes": func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", r.URL.Query().Get("n"))
		_, _ = w.Write(pattern(number(r, "n")))
	},
	"/trailers": func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Trailer", "X-Announced")
		fmt.Fprint(w, "one")
		flush(w)
		fmt.Fprint(w, "two")
		w.Header().Set("X-Announced", "yes")
		w.Header().Set(http.TrailerPrefix+"X-Surprise", "too")
	},
	"/hints": func(w http.ResponseWriter, r *http.Request) {
		for _, link := range []string{"</a.css>; rel=preload", "</b.js>; rel=preload"} {
			w.Header().Set("Link", link)
			w.WriteHeader(http.StatusEarlyHints)
		}
		fmt.Fprint(w, "page")
	},
	"/cookies": func(w http.ResponseWriter, r *http.Request) {
		for i := range number(r, "n") {
			w.Header().Add("Set-Cookie", fmt.Sprintf("c%d=%s", i, strings.Repeat("v", number(r, "size"))))
		}
	},
	// Sends each piece of the upload back as it comes.
	"/duplex": func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		flush(w)
		buffer := make([]byte, 4096)
		for {
			length, err := r.Body.Read(buffer)
			_, _ = w.Write(buffer[:length])
			flush(w)
			if err != nil {
				return
			}
		}
	},
	"/events": func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "data: first\n")
		flush(w)
		<-r.Context().Done()
		if r.URL.Query().Has("id") {
			ending(r) <- "cancelled"
		}
	},
	"/hang": func(w http.ResponseWriter, r *http.Request) {
		<-r.Context().Done()
	},
	"/upload": func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.ReadFull(r.Body, make([]byte, 1))
		ending(r) <- "begun"
		_, err := io.Copy(io.Discard, r.Body)
		ending(r) <- fmt.Sprintf("cut: %t", err != nil)
	},
	"/ending": func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, <-ending(r))
	},
	// Fails once the client has the first line.
	"/abort": func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "part\n")
		flush(w)
		<-ending(r)
		panic(http.ErrAbortHandler)
	},
	"/proceed": func(w http.ResponseWriter, r *http.Request) {
		ending(r) <- ""
	},
	"/close": func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		fmt.Fprint(w, "last")
	},
	"/raw": func(w http.ResponseWriter, r *http.Request) {
		connection, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(connection, rawResponses[r.URL.RawQuery])
		_ = connection.Close()
	},
}

func serve() {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr())
	server := http.Server{Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Date"] = nil
		handlers[r.URL.Path](w, r)
	})
	panic(server.Serve(listener))
}
