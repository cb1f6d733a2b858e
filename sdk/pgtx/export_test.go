package pgtx

var RowKey = rowKey
