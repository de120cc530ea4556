// Runs franz-go's schema registry on loopback, and prints its URL. It wants the user "analyst" with
// the password "secret".
package main

import (
	"encoding/base64"
	"fmt"

	"github.com/twmb/franz-go/pkg/sr/srfake"
)

func main() {
	login := base64.StdEncoding.EncodeToString([]byte("analyst:secret"))
	fmt.Println(srfake.New(srfake.WithAuth("Basic " + login)).URL())
	select {}
}
