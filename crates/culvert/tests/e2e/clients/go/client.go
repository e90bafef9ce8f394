package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strings"
	"sync"
	"time"
)

type client struct {
	http.Client
	// Tells this case's requests from the others' at the server.
	id string
}

func request(method, target string, body io.Reader) *http.Request {
	return must(http.NewRequest(method, "http://app.test"+target, body))
}

// send describes the whole response.
func (c *client) send(r *http.Request) string {
	var interim []string
	trace := httptrace.ClientTrace{Got1xxResponse: func(code int, header textproto.MIMEHeader) error {
		interim = append(interim, fmt.Sprint(code, header))
		return nil
	}}
	response := must(c.Do(r.WithContext(httptrace.WithClientTrace(r.Context(), &trace))))
	defer response.Body.Close()
	body := must(io.ReadAll(response.Body))
	if len(body) > 200_000 {
		body = []byte(digest(bytes.NewReader(body)))
	}
	return fmt.Sprint(interim, response.Proto, response.Status, response.Header, response.Close, string(body), response.Trailer)
}

func (c *client) get(target string) string {
	return c.send(request("GET", target, nil))
}

func (c *client) text(target string) string {
	return string(must(io.ReadAll(must(c.Get("http://app.test" + target)).Body)))
}

// open gives a response of which the first line has arrived.
func (c *client) open(target string) (io.Closer, *bufio.Reader) {
	body := must(c.Get("http://app.test" + target)).Body
	reader := bufio.NewReader(body)
	must(reader.ReadString('\n'))
	return body, reader
}

// unsized hides a body's length.
func unsized(body []byte) io.Reader {
	return io.MultiReader(bytes.NewReader(body))
}

var cases = map[string]func(c *client) any{
	"methods": func(c *client) any {
		var all []string
		for _, method := range []string{"GET", "POST", "PUT", "DELETE", "OPTIONS", "PROPFIND"} {
			all = append(all, c.send(request(method, "/echo?a=1&b=%2F+%20", nil)))
		}
		return all
	},
	"no body": func(c *client) any {
		head := c.send(request("HEAD", "/bytes?n=1000", nil))
		return []string{head, c.get("/status?code=204"), c.get("/status?code=304"), c.get("/status?code=599")}
	},
	"keep-alive": func(c *client) any {
		peers := map[string]bool{}
		for range 50 {
			peers[c.text("/peer")] = true
		}
		return len(peers)
	},
	"server closes": func(c *client) any {
		return []string{c.text("/close"), c.text("/close"), c.get("/echo")}
	},
	"download": func(c *client) any { return c.get("/bytes?n=3000000") },
	"upload": func(c *client) any {
		body := pattern(3_000_000)
		return []string{c.send(request("PUT", "/echo", bytes.NewReader(body))), c.send(request("PUT", "/echo", unsized(body)))}
	},
	"request trailers": func(c *client) any {
		r := request("POST", "/echo", unsized(pattern(10)))
		r.Trailer = http.Header{"X-Checksum": {"1"}}
		return c.send(r)
	},
	"response trailers": func(c *client) any { return c.get("/trailers") },
	"early hints":       func(c *client) any { return c.get("/hints") },
	"100-continue": func(c *client) any {
		r := request("PUT", "/echo", bytes.NewReader(pattern(100_000)))
		r.Header.Set("Expect", "100-continue")
		return c.send(r)
	},
	"100-continue declined": func(c *client) any {
		r := request("PUT", "/status?code=413", bytes.NewReader(pattern(100_000)))
		r.Header.Set("Expect", "100-continue")
		return []string{c.send(r), c.get("/echo")}
	},
	"large request head": func(c *client) any {
		r := request("GET", "/echo?"+strings.Repeat("q", 8000), nil)
		r.Header.Set("X-Token", strings.Repeat("t", 40_000))
		return c.send(r)
	},
	"many request cookies": func(c *client) any {
		r := request("GET", "/echo", nil)
		for i := range 180 {
			r.AddCookie(&http.Cookie{Name: fmt.Sprint("c", i), Value: "v"})
		}
		return c.send(r)
	},
	"many response cookies": func(c *client) any { return c.get("/cookies?n=180&size=10") },
	"large response head":   func(c *client) any { return c.get("/cookies?n=18&size=4000") },
	"duplex": func(c *client) any {
		reader, writer := io.Pipe()
		lines := bufio.NewReader(must(c.Do(request("POST", "/duplex", reader))).Body)
		var echoed []string
		for i := range 5 {
			fmt.Fprintln(writer, i)
			echoed = append(echoed, must(lines.ReadString('\n')))
		}
		writer.Close()
		return append(echoed, digest(lines))
	},
	"cancelled download": func(c *client) any {
		body, _ := c.open("/events?id=" + c.id)
		body.Close()
		return c.text("/ending?id=" + c.id)
	},
	"cancelled upload": func(c *client) any {
		reader, writer := io.Pipe()
		go func() { _, _ = c.Do(request("PUT", "/upload?id="+c.id, reader)) }()
		must(writer.Write(pattern(10_000)))
		begun := c.text("/ending?id=" + c.id)
		writer.CloseWithError(errors.New("cancelled"))
		return []string{begun, c.text("/ending?id=" + c.id)}
	},
	"server aborts": func(c *client) any {
		_, rest := c.open("/abort?id=" + c.id)
		c.get("/proceed?id=" + c.id)
		return []string{digest(rest), c.get("/echo")}
	},
	// Go's server allows 250 streams on a connection.
	"past the stream limit": func(c *client) any {
		for range 260 {
			body, _ := c.open("/events")
			defer body.Close()
		}
		return c.get("/echo")
	},
	"timeouts beside a healthy stream": func(c *client) any {
		reader, writer := io.Pipe()
		lines := bufio.NewReader(must(c.Do(request("POST", "/duplex", reader))).Body)
		var callers sync.WaitGroup
		for range 50 {
			callers.Add(1)
			go func() {
				defer callers.Done()
				for range 35 {
					ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
					_, _ = c.Do(request("GET", "/hang", nil).WithContext(ctx))
					cancel()
				}
			}()
		}
		callers.Wait()
		fmt.Fprintln(writer, "still here")
		return must(lines.ReadString('\n'))
	},
}

func runCase(address, version, name string) (outcome string) {
	defer func() {
		if failure := recover(); failure != nil {
			outcome = fmt.Sprint("FAILED: ", failure)
		}
	}()
	transport := &http.Transport{
		Protocols:             new(http.Protocols),
		ExpectContinueTimeout: time.Minute,
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, address)
		},
	}
	transport.Protocols.SetHTTP1(version == "HTTP/1.1")
	transport.Protocols.SetUnencryptedHTTP2(version == "HTTP/2")
	id := strings.ReplaceAll(version+name, " ", "-")
	return fmt.Sprint(cases[name](&client{http.Client{Transport: transport, Timeout: 20 * time.Second}, id}))
}

func runCases(address string) {
	var versions sync.WaitGroup
	for _, version := range []string{"HTTP/1.1", "HTTP/2"} {
		versions.Add(1)
		go func() {
			defer versions.Done()
			for _, name := range slices.Sorted(maps.Keys(cases)) {
				fmt.Printf("%s %s\t%q\n", version, name, runCase(address, version, name))
			}
		}()
	}
	versions.Wait()
}
