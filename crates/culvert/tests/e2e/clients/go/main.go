// Go's HTTP server and client. With no argument it serves and prints its address. With an address
// it runs the cases against that, and prints a line for each.
package main

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
)

func main() {
	if len(os.Args) == 1 {
		serve()
	} else {
		runCases(os.Args[1])
	}
}

// digest reads a body to its end, and describes it.
func digest(body io.Reader) string {
	hash := sha256.New()
	length, err := io.Copy(hash, body)
	return fmt.Sprintf("%d bytes %x, cut: %t", length, hash.Sum(nil)[:8], err != nil)
}

// pattern gives bytes in which a lost or repeated piece shows.
func pattern(length int) []byte {
	bytes := make([]byte, length)
	for i := range bytes {
		bytes[i] = byte(i % 251)
	}
	return bytes
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
