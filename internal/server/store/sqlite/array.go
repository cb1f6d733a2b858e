package sqlite

import (
	"encoding/hex"
	"strconv"

	"github.com/retryledger/retryledger/internal/server/store"
)

// jsonArray puts any number of items in one argument.
func jsonArray[T any](items []T, appendItem func([]byte, T) []byte) string {
	list := []byte{'['}
	for i, item := range items {
		if i > 0 {
			list = append(list, ',')
		}
		list = appendItem(list, item)
	}
	return string(append(list, ']'))
}

func keyList(keys []store.Key) string {
	return jsonArray(keys, func(list []byte, key store.Key) []byte {
		return append(hex.AppendEncode(append(list, '"'), key[:]), '"')
	})
}

func termList(terms []int64) string {
	return jsonArray(terms, func(list []byte, term int64) []byte { return strconv.AppendInt(list, term, 10) })
}
